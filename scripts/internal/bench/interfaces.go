//go:build linux

package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
	"github.com/nexusd/nexusd/scripts/internal/origin"
	"github.com/nexusd/nexusd/scripts/internal/stack"
)

// echoArguments need no node_id, since there is one node.
const echoArguments = `{"text":"` + greeting + `"}`

const initializeParams = `{"protocolVersion":"` + mcp.LatestLegacy + `","capabilities":{},` +
	`"clientInfo":{"name":"bench"}}`

func timeInterfaces(ctx context.Context, s *site) error {
	if _, err := s.addNodes(ctx, 1, 1); err != nil {
		return err
	}
	file, err := os.Create(s.Env.Path("synced"))
	if err != nil {
		return err
	}
	defer file.Close()
	probes := []probe{diskSync(file)}
	for _, more := range []func(context.Context) ([]probe, error){s.plainCalls, s.checkedCalls, s.serverRequests} {
		found, err := more(ctx)
		if err != nil {
			return err
		}
		probes = append(probes, found...)
	}
	for _, kilobytes := range []int{1, 100, 1_000, 16_000} {
		arguments := fmt.Sprintf(`{"text":"%s"}`, filler(kilobytes*1000))
		probes = append(probes, probe{
			fmt.Sprintf("a call with %d kB of arguments", kilobytes), fmt.Sprintf(`"%d bytes"`, len(arguments)),
			s.tool(ctx, "weigh", arguments),
		})
	}
	return s.timeProbes("%s, µs", micros, probes)
}

// filler is the inside of a JSON string of about that size.
func filler(size int) string {
	const line = `One line of a file, as a model would write it, with a \"quotation\" and an end.\n`
	return strings.Repeat(line, size/len(line))
}

func (s *site) plainCalls(ctx context.Context) ([]probe, error) {
	begun, result := s.Client(0).Open(ctx, http.MethodPost, "/mcp", request("initialize", initializeParams))
	if begun == nil {
		return nil, result.Err()
	}
	defer begun.Body.Close()
	session := []string{mcp.HeaderSession, begun.Header.Get(mcp.HeaderSession)}
	params := fmt.Sprintf(`"name":%q,"arguments":%s`, origin.Tool, echoArguments)
	ownEndpoint := fmt.Sprintf("/nodes/%s/%s/mcp", s.nodes[0], wire.BuiltinServer)
	return []probe{
		{"the limit: ping", `"result":{}`, s.rpc(ctx, "ping", "{}", session...)},
		{"initialize", `"serverInfo"`, s.rpc(ctx, "initialize", initializeParams)},
		{"a call, legacy era", greeting, s.tool(ctx, origin.Tool, echoArguments, session...)},
		{"a call, modern era", greeting, s.rpc(ctx, mcp.CallTool, "{"+params+","+modernMeta+"}",
			mcp.HeaderVersion, mcp.Modern, mcp.HeaderMethod, mcp.CallTool, mcp.HeaderName, origin.Tool)},
		{"a call at a server's endpoint", greeting,
			s.route(ctx, http.MethodPost, ownEndpoint, request(mcp.CallTool, "{"+params+"}"))},
		{"a call through /v1", greeting, s.route(ctx, http.MethodPost, "/v1/tools/echo/call", echoArguments)},
		{"a call through fleet_call", greeting, s.onAllNodes(ctx, origin.Tool).send},
		{"a call from the command line", greeting, s.command(ctx, "call", origin.Tool, echoArguments)},
		{"a call from the console", "&#34;text&#34;: &#34;" + greeting, func() (string, error) {
			return s.browser.Post("/console/tools/echo",
				url.Values{"do": {"call"}, "field.text": {greeting}, "field.node_id": {`"` + s.nodes[0] + `"`}})
		}},
		{"a task, from its start to its result", greeting, func() (string, error) {
			id, err := s.startTask(ctx, origin.Tool, echoArguments)
			if err != nil {
				return "", err
			}
			return s.rpc(ctx, mcp.TaskResult, fmt.Sprintf(`{"taskId":%q}`, id))()
		}},
	}, nil
}

// checkedCalls pass a member's reach, a guard, or a person.
func (s *site) checkedCalls(ctx context.Context) ([]probe, error) {
	var invitation struct{ URL string }
	invite := s.route(ctx, http.MethodPost, "/v1/users", `{"name":"ada","role":"member","all_nodes":true}`)
	if err := cmp.Or(invite.decode(&invitation), s.InstallGuards(ctx)); err != nil {
		return nil, err
	}
	_, failures := s.Join("ada", invitation.URL)
	callWith := func(token string) sender {
		header, err := s.bearer(ctx, token)
		failures = errors.Join(failures, err)
		return s.tool(ctx, origin.Tool, echoArguments, header...)
	}
	guarded := callWith(`{"name":"` + stack.GuardBefore + `"}`)
	allowed := callWith(`{"name":"allowed","approve":true}`)
	probes := []probe{
		{"a member's call", greeting, callWith(`{"name":"member","user":"ada"}`)},
		{"a guarded call", greeting, guarded},
		{"a call that is listed and approved", greeting,
			s.deciding(ctx, "allow", callWith(`{"name":"asking","approve":true}`))},
		{"a call under an allowance", greeting, allowed},
	}
	if failures != nil {
		return nil, failures
	}
	_, guardErr := guarded()
	_, err := s.deciding(ctx, "allow-tool", allowed)()
	return probes, cmp.Or(guardErr, err, s.Env.Await(ctx, "the guard's record", settleStep, func() error {
		return s.CheckGuardRan(ctx, stack.GuardBefore)
	}))
}

// deciding makes a call, and decides on it as soon as it is listed.
func (s *site) deciding(ctx context.Context, decision string, call sender) sender {
	return func() (reply string, err error) {
		waiting, ended := context.WithCancel(ctx)
		var calling errgroup.Group
		calling.Go(func() (err error) {
			defer ended()
			reply, err = call()
			return err
		})
		var list struct{ Approvals []struct{ ID string } }
		for err == nil && len(list.Approvals) == 0 {
			err = s.route(waiting, http.MethodGet, "/v1/approvals", "").decode(&list)
		}
		if err == nil {
			_, err = s.route(ctx, http.MethodPost, "/v1/approvals/"+list.Approvals[0].ID+"/"+decision, "")()
		}
		err = errors.Join(calling.Wait(), err)
		return reply, err
	}
}

// serverRequests go to the shop of the last node.
func (s *site) serverRequests(ctx context.Context) ([]probe, error) {
	node := s.nodes[len(s.nodes)-1]
	var list struct {
		Result struct{ Resources []struct{ URI string } }
	}
	if err := s.rpc(ctx, mcp.ListResources, "{}").decode(&list); err != nil || len(list.Result.Resources) == 0 {
		return nil, cmp.Or(err, errors.New("no resource is listed"))
	}
	prompt := fmt.Sprintf(`{"name":"shop.common","arguments":{"node_id":%q,"topic":%q}}`, node, greeting)
	say := fmt.Sprintf(`{"node_id":%q,"text":%q}`, node, greeting)
	return []probe{
		{"a call of an HTTP server", greeting, s.tool(ctx, "say", say)},
		{"prompts/get", greeting, s.rpc(ctx, mcp.GetPrompt, prompt)},
		{"resources/read", "in stock",
			s.rpc(ctx, mcp.ReadResource, fmt.Sprintf(`{"uri":%q}`, list.Result.Resources[0].URI))},
		{"prompts/list", `"shop.common"`, s.rpc(ctx, mcp.ListPrompts, "{}")},
		{"resources/list, first page", `"name":"common"`, s.rpc(ctx, mcp.ListResources, "{}")},
	}, nil
}
