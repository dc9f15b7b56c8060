package console

import (
	"context"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
	"github.com/nexusd/nexusd/sdk/page"
)

// locked reports an agentlink that runs without --allow-remote-manage.
func (a object) locked() bool { return a.Text("allow_remote_manage") == "false" }

func starting(server object) bool { return server.Status() == wire.ServerStarting }

func showServers(n nodeRequest) error {
	return n.read("servers.html", func(ctx context.Context) (map[string]any, error) {
		got, err := n.get(ctx, []string{"mcp"})
		servers, pager := n.paginate(got.List("servers"), 50)
		return map[string]any{
			"Servers": servers, "Pager": pager, "Locked": got.locked(),
			"Starting": slices.ContainsFunc(servers, starting),
		}, err
	})
}

func showServer(n nodeRequest) error {
	r := nodePage{nodeRequest: n}
	// A refused form keeps the variable's name, unless that may be a value in the wrong place.
	if key := strings.TrimSpace(n.PostFormValue("key")); n.PostFormValue("do") == "set" && mcpconfig.CheckVariable(key) == nil {
		r.From = n.with("key", key)
	}
	return r.read("server.html", func(ctx context.Context) (map[string]any, error) {
		got, err := n.get(ctx, []string{"mcp", n.Query("name")})
		if err != nil {
			return nil, err
		}
		server := got.Object("server")
		found := map[string]any{
			"Server": server, "Config": got.Object("config"), "Locked": got.locked(), "Starting": starting(server),
		}
		environment, err := n.get(ctx, []string{"mcp", n.Query("name"), "env"})
		if err != nil {
			found["NoVariables"] = fault.Public(ctx, err)
		}
		variables := environment.List("items")
		found["Variables"], found["Key"] = variables, suggestedKey(n.Query("key"), variables)
		return found, nil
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

// control sends the form's action to this page's server.
func (n nodeRequest) control(body any) (object, error) {
	return n.alter(http.MethodPost, body, "mcp", n.Query("name"), n.PostFormValue("do"))
}

func switchServer(n nodeRequest) error {
	_, err := n.control(nil)
	return n.again(err, "The server is "+n.PostFormValue("do")+"d.")
}

func refreshServer(n nodeRequest) error {
	_, err := n.control(nil)
	return n.again(err, "The server has listed its tools again.")
}

func removeServer(n nodeRequest) error {
	_, err := n.alter(http.MethodDelete, nil, "mcp", n.Query("name"))
	return n.done(err, n.Link(serversPath), "The server is removed.")
}

func authorizeServer(n nodeRequest) error {
	got, err := n.control(api.Authorization{CallbackID: n.PostFormValue("callback")})
	if err != nil {
		return err
	}
	found := map[string]any{"Options": got.List("callback_options"), "Expires": got.Time("expires_at")}
	if address, err := url.Parse(got.Text("authorization_url")); err == nil && address.Host != "" && (address.Scheme == "https" || address.Scheme == "http") {
		found["Address"], found["Host"] = got.Text("authorization_url"), address.Host
	} else if len(got.List("callback_options")) == 0 {
		return fault.New(fault.InvalidResult, "The node gave no http or https address to sign in at.")
	}
	return n.show("authorize.html", nodePage{nodeRequest: n, Content: found})
}

func setVariable(n nodeRequest) error {
	key := strings.TrimSpace(n.PostFormValue("key"))
	// A password field drops line breaks, so a value with several lines has a field of its own.
	line, lines := page.Text(n.Request, "value"), page.Text(n.Request, "lines")
	value := strings.TrimSuffix(line+lines, "\n")
	if err := mcpconfig.CheckVariable(key); err != nil { // before it is taken for a part of the route
		return fault.New(fault.InvalidArgument, "Nothing was sent: %v.", err)
	}
	if strings.TrimSpace(value) == "" || line != "" && lines != "" {
		return fault.New(fault.InvalidArgument, "Nothing was sent: type the value into one of the two fields.")
	}
	_, err := n.alter(http.MethodPut, api.Variable{Value: &value}, "mcp", n.Query("name"), "env", key)
	return n.again(err, "The variable is set.")
}

func unsetVariable(n nodeRequest) error {
	_, err := n.alter(http.MethodDelete, nil, "mcp", n.Query("name"), "env", n.PostFormValue("key"))
	return n.again(err, "The variable is unset.")
}
