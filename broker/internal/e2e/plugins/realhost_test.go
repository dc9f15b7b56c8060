package plugins

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"sync"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

// brokerHost is a broker, whose plugins are processes.
type brokerHost struct {
	*testbed.Broker
	mu     sync.Mutex
	tokens map[string]testbed.Client
	users  map[string]*testbed.User // by id
}

func (h *brokerHost) clientOf(caller sdktest.Caller) testbed.Client {
	h.mu.Lock()
	defer h.mu.Unlock()
	if _, made := h.tokens[caller.Token]; !made {
		if h.tokens == nil {
			h.tokens = map[string]testbed.Client{}
		}
		request := admin.TokenRequest{
			Name: caller.Token, User: caller.UserID,
			ScopeSpec: authz.ScopeSpec{ReadOnly: caller.ReadOnly, Permissions: caller.Permissions},
		}
		create := h.NewToken
		if user := h.users[caller.UserID]; user != nil && !caller.Delegated {
			create = user.NewToken
		}
		h.tokens[caller.Token] = create(request)
	}
	return h.tokens[caller.Token]
}

func (h *brokerHost) callAs(ctx context.Context, caller sdktest.Caller, tool, arguments string) string {
	if user := h.users[caller.UserID]; user != nil && caller.Token == "" {
		resp := user.API(http.MethodPost, "/v1/tools/"+tool+"/call", arguments)
		if resp.Status != http.StatusOK {
			return answerOf(resp)
		}
		return must.Decode[struct{ Content []struct{ Text string } }](resp.Body).Content[0].Text
	}
	if caller.Token == "" {
		var o testbed.CallResult
		if err := h.TryManage(http.MethodPost,
			"/v1/tools/"+tool+"/call", json.RawMessage(arguments), &o.Result); err != nil {
			return err.Error()
		}
		return o.Result.Content[0].Text
	}
	meta := strings.Replace(testbed.ModernMeta, "{", `{"progressToken":1,`, 1)
	resp := h.clientOf(caller).DoContext(ctx, http.MethodPost, "/mcp",
		testbed.RPC("1", "tools/call", fmt.Sprintf(`{"name":%q,"arguments":%s,%s}`, tool, arguments, meta)),
		append(testbed.ModernHeaders("tools/call", tool), "Accept", "text/event-stream")...)
	for line := range strings.Lines(resp.Body) {
		line = strings.TrimPrefix(line, "data: ")
		if line[0] != '{' {
			continue
		}
		report := must.Decode[struct {
			Params *struct {
				Progress, Total float64
				Message         string
			}
		}](line).Params
		switch o := must.Decode[testbed.CallResult](line); {
		case report != nil:
			caller.Progress(report.Progress, report.Total, report.Message)
		case o.Error != nil:
			return o.Error.Message
		default:
			return o.Result.Content[0].Text
		}
	}
	return fmt.Sprint("no answer: ", resp.Err)
}

func (h *brokerHost) shared(caller sdktest.Caller) string {
	return h.callAs(h.T.Context(), caller, "agentdock_context", "{}")
}

func (h *brokerHost) addNode() {
	h.NewNode("n", testbed.WithTools(mock.Echo,
		mock.Renamed(mock.Echo, "echo_write", false), mock.Renamed(mock.Echo, "other", false)))
}

func (h *brokerHost) audit() (lines string) {
	for _, record := range h.AuditRecords("") {
		lines += record.Action + " " + record.Subject + "\n"
	}
	return lines
}

func (h *brokerHost) routes() testbed.Client { return h.WithToken(testbed.APIToken) }
