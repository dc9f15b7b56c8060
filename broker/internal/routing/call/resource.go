package call

import (
	"errors"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/routing/directory"
	"github.com/nexusd/nexusd/broker/internal/routing/resourceuri"
	"github.com/nexusd/nexusd/internal/mcp"
)

// resourceTarget is the reading of a resource whose URI names its server.
type resourceTarget struct {
	nodeTarget
	// asked is the URI as the client wrote it.
	asked string
	uri   resourceuri.URI
	// allowed reports whether the caller may read it.
	allowed Permit
}

// errNoResource refuses a resource that does not exist, or that the caller may not read.
func errNoResource(uri string) error {
	err := mcp.Errorf(mcp.CodeResourceNotFound,
		"There is no resource %.200q. Use a URI exactly as a list or a result of this endpoint gave it.", uri)
	err.Data = mcp.Encode(map[string]string{"uri": catalog.Clip(uri, 2_000)})
	return err
}

// isOwnLink reports whether a URI names the server at whose endpoint the call is.
func (c *state) isOwnLink(text string) bool {
	uri, ok := resourceuri.Parse(text)
	return ok && uri.Node == c.Endpoint.Node.ID && uri.Server == c.Endpoint.Server
}

func (p *Pipeline) resolveResource(c *state, params mcp.Object) target {
	asked := params.Text("uri")
	candidates := []string{asked}
	if _, ok := resourceuri.Parse(asked); !ok {
		if c.Endpoint.IsFleet() && len(appServers(c.tools, asked)) > 0 {
			return appTarget{}
		}
		candidates = p.findLink(c, asked)
	}
	var readable []resourceTarget
	var alternatives []string
	for _, candidate := range candidates {
		uri, _ := resourceuri.Parse(candidate)
		if allowed := p.permitToRead(c, uri); allowed() && (c.Endpoint.IsFleet() || c.isOwnLink(candidate)) {
			readable = append(readable, resourceTarget{asked: asked, uri: uri, allowed: allowed})
			alternatives = append(alternatives, candidate)
		}
	}
	if len(readable) == 0 {
		return refuse(errNoResource(asked))
	}
	if len(readable) > 1 {
		return refuse(mcp.Errorf(mcp.CodeInvalidParams, "Several servers gave this link. Read one of these: %s",
			strings.Join(alternatives, " ")))
	}
	t := readable[0]
	t.nodeTarget = c.route(c.serverOf(t.uri), mcp.Member{Name: "uri", Value: mcp.Quote(t.uri.Original)})
	return t
}

func (c *state) serverOf(uri resourceuri.URI) directory.Server {
	return directory.Find(c.tools.Find(uri.Node), uri.Server)
}

// permitToRead allows a granted link for as long as the caller may use the tool that gave it.
func (p *Pipeline) permitToRead(c *state, uri resourceuri.URI) Permit {
	tools, server, isFleet := c.tools, c.serverOf(uri), c.Endpoint.IsFleet()
	if uri.Grant == "" {
		return func() bool { return server.Resources && tools.MayBrowse(server.Node) }
	}
	name, granted := uri.GrantedBy(p.LinkKey, c.caller.ID)
	return func() bool {
		if !granted || !server.Resources || !tools.Sees(server.Node) {
			return false
		}
		tool := server.Node.Offer().FindOriginal(server.Name, name)
		if isFleet {
			return tools.MayUse(server.Node, tool)
		}
		return tools.MayUseAtServer(server.Node, tool)
	}
}

func (t resourceTarget) authorize(*state) (Permit, error) { return t.allowed, nil }

// dispatch gives the resource the URI by which the client asked, and its other parts URIs that name their server.
func (t resourceTarget) dispatch(p *Pipeline, c *state) (mcp.Object, error) {
	result, err := t.nodeTarget.dispatch(p, c)
	if refusal, refused := errors.AsType[*mcp.Error](err); refused {
		if data := mcp.AsObject(refusal.Data); data.Text("uri") == t.uri.Original {
			data.Set("uri", mcp.Quote(t.asked))
			err = &mcp.Error{Code: refusal.Code, Message: refusal.Message, Data: data.JSON()}
		}
	}
	if err != nil {
		return nil, err
	}
	return result, p.editObjects(&result, "contents", func(content *mcp.Object) {
		switch original := content.Text("uri"); {
		case original == t.uri.Original:
			content.Set("uri", mcp.Quote(t.asked))
		case original != "" && c.Endpoint.IsFleet():
			content.Set("uri",
				mcp.Quote(resourceuri.URI{Node: t.uri.Node, Server: t.uri.Server, Original: original}.String()))
		}
	})
}

func (p *Pipeline) resolveTemplateCompletion(c *state, params mcp.Object) target {
	ref := params.Object("ref")
	uri, _ := resourceuri.Parse(ref.Text("uri"))
	server := c.serverOf(uri)
	switch {
	case !server.Resources || !c.tools.MayBrowse(server.Node):
		return refuse(mcp.Errorf(mcp.CodeInvalidParams,
			"There is no template %.200q. List the templates again.", ref.Text("uri")))
	case !server.Completions:
		return completion(nil)
	}
	ref.Set("uri", mcp.Quote(uri.Original))
	sent := mcp.Object{{Name: "ref", Value: ref.JSON()}}
	for _, name := range []string{"argument", "context"} {
		if value := params.Get(name); value != nil {
			sent.Set(name, value)
		}
	}
	return c.route(server, sent...)
}
