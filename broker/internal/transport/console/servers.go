package console

import (
	"context"
	"net/url"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
	"github.com/nexusd/nexusd/sdk/page"
)

// locked reports an agentlink that runs without --allow-remote-manage.
func (o object) locked() bool { return o.Text("allow_remote_manage") == "false" }

func starting(server object) bool { return server.Status() == wire.ServerStarting }

func showServers(n nodeRequest) error {
	return n.load("servers.html", func(ctx context.Context) (map[string]any, error) {
		got, err := asObject(n.runtime().Servers(ctx))
		servers, pager := paginate(n.request, got.List("servers"), 50)
		return map[string]any{
			"Servers": servers, "Pager": pager, "Locked": got.locked(),
			"Starting": slices.ContainsFunc(servers, starting),
		}, err
	})
}

func showServer(n nodeRequest) error {
	p := nodePage{nodeRequest: n}
	// A refused form keeps the variable's name, unless that may be a value in the wrong place.
	key := strings.TrimSpace(n.PostFormValue("key"))
	if n.PostFormValue("do") == "set" && mcpconfig.CheckVariable(key) == nil {
		p.From = n.with("key", key)
	}
	return p.load("server.html", func(ctx context.Context) (map[string]any, error) {
		got, err := asObject(n.runtime().Server(ctx, n.Query("name")))
		if err != nil {
			return nil, err
		}
		server := got.Object("server")
		content := map[string]any{
			"Server": server, "Config": got.Object("config"), "Locked": got.locked(), "Starting": starting(server),
		}
		environment, err := asObject(n.runtime().Variables(ctx, n.Query("name")))
		if err != nil {
			content["NoVariables"] = fault.Public(ctx, err)
		}
		variables := environment.List("items")
		content["Variables"] = variables
		content["Key"] = suggestedKey(n.Query("key"), variables)
		return content, nil
	})
}

// suggestedKey is the name that was typed, or else the first that lacks a value.
func suggestedKey(typed string, variables []object) string {
	if mcpconfig.CheckVariable(typed) == nil {
		return typed
	}
	for _, variable := range variables {
		if variable.Text("configured") == "false" {
			return variable.Text("key")
		}
	}
	return ""
}

// controlServer sends the form's action to this page's server.
func (n nodeRequest) controlServer() error {
	_, err := n.change(func(ctx context.Context) (mcp.Raw, error) {
		return n.runtime().ControlServer(ctx, n.Query("name"), n.PostFormValue("do"))
	})
	return err
}

func switchServer(n nodeRequest) error {
	return n.reload(n.controlServer(), "The server is "+n.PostFormValue("do")+"d.")
}

func refreshServer(n nodeRequest) error {
	return n.reload(n.controlServer(), "The server has listed its tools again.")
}

func removeServer(n nodeRequest) error {
	return n.finish(n.controlServer(), n.Link(serversPath), "The server is removed.")
}

func authorizeServer(n nodeRequest) error {
	got, err := n.change(func(ctx context.Context) (mcp.Raw, error) {
		return n.runtime().AuthorizeServer(ctx, n.Query("name"), n.PostFormValue("callback"))
	})
	if err != nil {
		return err
	}
	content := map[string]any{"Options": got.List("callback_options"), "Expires": got.Time("expires_at")}
	address, err := url.Parse(got.Text("authorization_url"))
	if err == nil && address.Host != "" && (address.Scheme == "https" || address.Scheme == "http") {
		content["Address"] = got.Text("authorization_url")
		content["Host"] = address.Host
	} else if len(got.List("callback_options")) == 0 {
		return fault.New(fault.InvalidResult, "The node gave no http or https address to sign in at.")
	}
	return n.show("authorize.html", nodePage{nodeRequest: n, Content: content})
}

func setVariable(n nodeRequest) error {
	key := strings.TrimSpace(n.PostFormValue("key"))
	// A password field drops line breaks, so a value with several lines has a field of its own.
	line, lines := page.Text(n.Request, "value"), page.Text(n.Request, "lines")
	value := strings.TrimSuffix(line+lines, "\n")
	if err := mcpconfig.CheckVariable(key); err != nil { // a bad name is reported before a missing value
		return fault.New(fault.InvalidArgument, "Nothing was sent: %v.", err)
	}
	if strings.TrimSpace(value) == "" || line != "" && lines != "" {
		return fault.New(fault.InvalidArgument, "Nothing was sent: type the value into one of the two fields.")
	}
	_, err := n.change(func(ctx context.Context) (mcp.Raw, error) {
		return n.runtime().SetVariable(ctx, n.Query("name"), key, value)
	})
	return n.reload(err, "The variable is set.")
}

func unsetVariable(n nodeRequest) error {
	_, err := n.change(func(ctx context.Context) (mcp.Raw, error) {
		return n.runtime().UnsetVariable(ctx, n.Query("name"), n.PostFormValue("key"))
	})
	return n.reload(err, "The variable is unset.")
}
