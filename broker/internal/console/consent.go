package console

import "github.com/nexusd/nexusd/broker/internal/oauth"

// withRequest serves a client's request, unless the client is to be told that it is malformed.
func (c *Console) withRequest(v *visit, serve func(*oauth.Request) error) error {
	request, err := c.OAuth.Read(v.Context(), v.URL.Query())
	switch {
	case err != nil:
		return err
	case request.Refusal != "":
		return v.redirect(request.Refusal)
	}
	return serve(request)
}

func (c *Console) showConsent(v *visit) error {
	return c.withRequest(v, func(request *oauth.Request) error { return c.askForConsent(v, request) })
}

func (c *Console) askForConsent(v *visit, request *oauth.Request) error {
	data := c.scopeChoices()
	if node, _ := c.Fleet.Find(request.NodeID); node != nil {
		data = map[string]any{"Lives": lives, "Node": node.Record().Name}
	}
	data["Request"] = request
	return v.show("consent.html", data)
}

func (c *Console) consent(v *visit) error {
	return c.withRequest(v, func(request *oauth.Request) error {
		if v.PostFormValue("decision") != "allow" {
			return v.redirect(request.Deny())
		}
		var answer string
		scope, expires, err := c.chosenScope(v, request.NodeID)
		if err == nil {
			answer, err = request.Allow(v.SignIn.Principal, scope, expires)
		}
		if err != nil {
			return c.askForConsent(v.refused(err), request)
		}
		return v.redirect(answer)
	})
}
