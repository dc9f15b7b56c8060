package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"sync"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/e2e/fixture"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

// realHost is a broker, whose plugins are processes.
type realHost struct {
	*world
	mu     sync.Mutex
	tokens map[string]client
}

// fixtureScript is a program that runs the fixture, after the shell commands in first.
func fixtureScript(opts fixture.Options, first string) string {
	built()
	return fmt.Sprintf("#!/bin/sh\n%s\nexec %s/fixture-plugin '%s'\n", first, binDir, encode(opts))
}

func (w *world) installProgram(program string) string {
	return orFailure("", w.tryManage(http.MethodPost, "/v1/plugins", strings.NewReader(program), nil))
}

func (w *world) install(opts fixture.Options) string {
	return w.installProgram(fixtureScript(opts, ""))
}

func (h *realHost) clientOf(caller sdktest.Caller) client {
	h.mu.Lock()
	defer h.mu.Unlock()
	if _, made := h.tokens[caller.Token]; !made {
		if h.tokens == nil {
			h.tokens = map[string]client{}
		}
		h.tokens[caller.Token] = h.newToken(api.TokenRequest{
			Name: caller.Token, ScopeSpec: authz.ScopeSpec{ReadOnly: caller.ReadOnly, Permissions: caller.Permissions},
		})
	}
	return h.tokens[caller.Token]
}

func (h *realHost) callAs(ctx context.Context, caller sdktest.Caller, tool, arguments string) string {
	if caller.Token == "" {
		var o outcome
		if err := h.tryManage(http.MethodPost, "/v1/tools/"+tool+"/call", json.RawMessage(arguments), &o.Result); err != nil {
			return err.Error()
		}
		return o.Result.Content[0].Text
	}
	meta := strings.Replace(modernMeta, "{", `{"progressToken":1,`, 1)
	resp := h.clientOf(caller).doContext(ctx, http.MethodPost, "/mcp",
		rpc("1", "tools/call", fmt.Sprintf(`{"name":%q,"arguments":%s,%s}`, tool, arguments, meta)),
		append(modernHeaders("tools/call", tool), "Accept", "text/event-stream")...)
	for line := range strings.Lines(resp.body) {
		line = strings.TrimPrefix(line, "data: ")
		if line[0] != '{' {
			continue
		}
		report := decode[struct {
			Params *struct {
				Progress, Total float64
				Message         string
			}
		}](line).Params
		switch o := decode[outcome](line); {
		case report != nil:
			caller.Progress(report.Progress, report.Total, report.Message)
		case o.Error != nil:
			return o.Error.Message
		default:
			return o.Result.Content[0].Text
		}
	}
	return fmt.Sprint("no answer: ", resp.err)
}

func (w *world) configure(changes string) string {
	var settings hostcore.Settings
	if err := w.tryManage(http.MethodPatch, "/v1/plugins/alpha/settings", json.RawMessage(changes), &settings); err != nil {
		return err.Error()
	}
	for name, set := range settings.Secrets {
		settings.Values[name] = json.RawMessage(encode(set))
	}
	return encode(settings.Values)
}

func (h *realHost) shared(caller sdktest.Caller) string {
	return h.callAs(h.t.Context(), caller, "agentdock_context", "{}")
}

func (w *world) addNode() {
	w.newNode("n", serving(echo, renamed(echo, "echo_write", false), renamed(echo, "other", false)))
}

func (w *world) audit() (lines string) {
	for _, record := range w.audited("") {
		lines += record.Action + " " + record.Subject + "\n"
	}
	return lines
}

func (w *world) routes() client { return w.as(apiToken) }
