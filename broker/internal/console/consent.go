package console

import (
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/agentlink/fault"
	"github.com/nexusd/nexusd/broker/internal/access"
	"github.com/nexusd/nexusd/broker/internal/oauth"
)

// offered bounds the tags, and the nodes, that get a box to tick. The rest can be typed.
const offered = 24

// choice is a box to tick, or an option.
type choice struct{ Value, Label string }

var lives = []choice{{"", "When I revoke it"}, {"1h", "In an hour"}, {"24h", "In a day"}, {"168h", "In 7 days"}, {"720h", "In 30 days"}, {"2160h", "In 90 days"}}

// Ticked reports whether the form that was sent had this value.
func (v *visit) Ticked(name, value string) bool { return slices.Contains(v.PostForm[name], value) }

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
	return c.withRequest(v, func(request *oauth.Request) error { return c.askForConsent(v, request, nil) })
}

func (c *Console) askForConsent(v *visit, request *oauth.Request, problem error) error {
	data := map[string]any{"Request": request, "Lives": lives}
	if node, _ := c.Fleet.Find(request.NodeID); node != nil {
		data["Node"] = node.Record().Name
	} else {
		data["Nodes"], data["MoreNodes"] = c.nodeChoices()
		data["Permissions"] = c.Plugins.Permissions()
	}
	return v.show("consent.html", data, problem)
}

func (c *Console) nodeChoices() (choices []choice, more bool) {
	tags := map[string]bool{}
	nodes := c.Fleet.Nodes()
	for i, node := range nodes {
		record := node.Record()
		if i < offered {
			choices = append(choices, choice{node.ID, record.Name})
		}
		for _, tag := range record.Tags {
			tags[access.TagPrefix+tag] = true
		}
	}
	for _, tag := range slices.Sorted(maps.Keys(tags))[:min(len(tags), offered)] {
		choices = append(choices, choice{tag, tag})
	}
	return choices, max(len(nodes), len(tags)) > offered
}

func (c *Console) consent(v *visit) error {
	return c.withRequest(v, func(request *oauth.Request) error {
		if v.PostFormValue("decision") != "allow" {
			return v.redirect(request.Deny())
		}
		var answer string
		scope, expires, err := c.chosen(v, request)
		if err == nil {
			answer, err = request.Allow(v.SignIn.Principal, scope, expires)
		}
		if err != nil {
			return c.askForConsent(v, request, err)
		}
		return v.redirect(answer)
	})
}

func listed(text, separators string) (items []string) {
	for item := range strings.FieldsFuncSeq(text, func(r rune) bool { return strings.ContainsRune(separators, r) }) {
		if item = strings.TrimSpace(item); item != "" {
			items = append(items, item)
		}
	}
	return items
}

// chosen reads the form. Where it contradicts itself, the narrower reading counts.
func (c *Console) chosen(v *visit, request *oauth.Request) (scope access.Scope, expires time.Time, err error) {
	level := v.PostFormValue("level")
	scope = access.Scope{Tools: listed(v.PostFormValue("tools"), ", "), Approve: level == "approve", ReadOnly: level != "approve" && level != "full"}
	if life := v.PostFormValue("life"); life != "" {
		period, _ := time.ParseDuration(life) // a damaged one ends at once
		expires = time.Now().Add(period).Truncate(time.Second)
	}
	if request.NodeID != "" {
		scope.Nodes = []string{request.NodeID}
		return scope, expires, nil
	}
	for _, permission := range c.Plugins.Permissions() {
		if v.Ticked("permission", permission.Name) {
			scope.Permissions = append(scope.Permissions, permission.Name)
		}
	}
	nodes := slices.Concat(v.PostForm["node"], listed(v.PostFormValue("more_nodes"), ","))
	if len(nodes) == 0 && v.PostFormValue("reach") != "all" {
		return scope, expires, fault.New(fault.InvalidArgument, "Tick at least one machine or tag, or choose all machines.")
	}
	scope.Nodes, err = c.Fleet.Selectors(nodes)
	return scope, expires, err
}
