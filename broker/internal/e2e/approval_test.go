package e2e

import (
	"context"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

func (w *world) careful(name string) client {
	return w.newToken(api.TokenRequest{Name: name, ScopeSpec: authz.ScopeSpec{Approve: true}})
}

func (w *world) awaitHeld(count int) []approval.Call {
	w.t.Helper()
	var list api.ApprovalList
	eventually(w.t, fmt.Sprint(count, " calls that wait"), func() bool {
		w.manage(http.MethodGet, "/v1/approvals", nil, &list)
		return len(list.Approvals) == count
	})
	return list.Approvals
}

func (w *world) decide(verb string) approval.Call {
	w.t.Helper()
	call := w.awaitHeld(1)[0]
	w.manage(http.MethodPost, "/v1/approvals/"+call.ID+"/"+verb, nil, nil)
	return call
}

func TestADestructiveCallWaitsForTheOwnerAtEveryDoor(t *testing.T) {
	t.Parallel()
	w, g := newWorld(t), newGate()
	g.release()
	config := serving(echo, g.tool())
	config.Servers = append(config.Servers, legacy("s", definition("silent"),
		`{"name":"adds","inputSchema":{"type":"object"},"annotations":{"destructiveHint":false}}`))
	w.newNode("n", config)
	w.awaitNames("agentdock_context adds echo silent wait")
	careful := w.careful("careful")
	careful.call("echo", `{"node_id":"n"}`).text(t)
	careful.call("adds", `{"node_id":"n"}`).text(t)

	call := careful.callAsync("wait", `{"node_id":"n","n":1.0,"cmd":"ls","cmd":"rm"}`)
	w.awaitHeld(1)
	equal(t, "run before the decision", len(g.started), 0)
	held := w.decide("allow")
	equal(t, "shown", held.Who+" "+held.Node+" "+string(held.Arguments), "careful n "+receive(t, call).text(t))
	contains(t, fmt.Sprint(w.tryManage(http.MethodPost, "/v1/approvals/"+held.ID+"/allow", nil, nil)), "NOT_FOUND")

	for door, call := range map[string]func() outcome{
		"/mcp":       func() outcome { return careful.call("wait", `{"node_id":"n"}`) },
		"per server": func() outcome { return careful.at("n", "s").call("silent", `{}`) },
		"fleet_call": func() outcome { return careful.call("fleet_call", `{"tool":"wait","nodes":"*"}`) },
		"a grant": func() outcome {
			return w.as(w.newOwner().grant(w.newApp("app"), "level", "approve").Access).call("wait", `{"node_id":"n"}`)
		},
	} {
		waiting := async(call)
		w.decide("deny")
		contains(t, door+receive(t, waiting).body, "NOT_APPROVED", "denied")
	}
	equal(t, "runs", len(g.started), 1)
	equal(t, "audited", fmt.Sprint(len(w.audited("action=approval")), len(w.audited("outcome=NOT_APPROVED"))), "5 4")
}

func TestNoAnswerMeansNo(t *testing.T) {
	t.Parallel()
	w, g := newWorld(t), newGate()
	w.newNode("n", agentlink.Config{Tools: []agentlink.Tool{g.tool()}})
	careful, revoked := w.careful("careful"), w.careful("revoked")

	ctx, leave := context.WithCancel(t.Context())
	go careful.doContext(ctx, http.MethodPost, "/mcp", toolCall("1", "wait", `{"node_id":"n"}`))
	go careful.callModern(ctx, "wait", `{"node_id":"n"}`)
	call := revoked.callAsync("wait", `{"node_id":"n"}`)
	w.awaitHeld(3)
	leave()
	w.manage(http.MethodDelete, "/v1/tokens/revoked", nil, nil)
	receive(t, call).fails(t, "UNAUTHORIZED")
	w.awaitHeld(0)

	careful.call("wait", "{\"node_id\":\"n\",\"a\":\"\xff\"}").fails(t, "not UTF-8")
	greedy, large := w.careful("greedy"), `{"node_id":"n","pad":"`+strings.Repeat("x", 11<<20)+`"}`
	greedy.callAsync("wait", large)
	greedy.callAsync("wait", large)
	call = careful.callAsync("wait", `{"node_id":"n"}`)
	w.awaitHeld(3)
	greedy.call("wait", large).fails(t, "RATE_LIMITED")
	w.stop()
	receive(t, call).fails(t, "NOT_APPROVED", "stopping")
	w.config.Timing.Approval = time.Millisecond
	w.start()
	w.awaitOnline("n", true)
	careful.call("wait", `{"node_id":"n"}`).fails(t, "NOT_APPROVED", "did not come")
	equal(t, "runs", len(g.started), 0)
}

func TestACallThatRunsAtACrashIsInTheAuditLog(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	h.pair("n")
	h.start("agentlink run -- " + serverCommand())
	h.awaitNames(besideBundled(sdkTools))
	call := h.as(h.newToken("careful --approve")).callAsync("hang", `{"node_id":"n"}`)
	eventually(t, "a call that waits", func() bool {
		return strings.Contains(h.sh("nexusd approval list"), `hang of the server "default" on n`)
	})
	h.sh("nexusd approval allow " + strings.Fields(h.sh("nexusd approval list"))[0])
	eventually(t, "its record", func() bool { return strings.Contains(h.sh("nexusd audit --outcome running"), "hang") })
	h.crashBroker()
	receive(t, call)
	contains(t, h.sh("nexusd audit --who careful"), "hang", "running")
	contains(t, h.refused("nexusd approval allow ''"), "no name or id")
}

func TestTheOwnerApprovesACentralToolsWritesByCommand(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	careful := h.as(h.newToken("careful --approve"))
	contains(t, h.sh("nexusd token list"), "with approval")
	careful.call("workflow_template_manage", `{"action":"list"}`).text(t)
	following := h.start("nexusd audit --follow --who careful")
	following.find(t, `(workflow_template_manage)`)

	call := careful.callAsync("private_note_manage",
		"{\"action\":\"write\",\"confirmed\":true,\"title\":\"t\",\"content\":\"planted \u202e\\u001b[2J\u00e9\"}")
	var listed string
	eventually(t, "a call that waits", func() bool {
		listed = h.sh("nexusd approval list")
		return strings.HasPrefix(listed, "call_")
	})
	contains(t, listed, `private_note_manage on the broker, for "careful"`, `"planted \u202e\u001b[2Jé"`)
	contains(t, h.refused("nexusd approval allow call_0 "+regexp.MustCompile(`call_\w+`).FindString(listed)),
		"Allowed private_note_manage", "call_0: NOT_FOUND")
	receive(t, call).text(t)
	following.find(t, `(private_note_manage +- +ok)`)
	equal(t, "each record once",
		len(regexp.MustCompile(`workflow_template_manage +- +ok`).FindAllString(following.output.String(), -1)), 1)
	equal(t, "on disk", fmt.Sprint(h.onDisk("planted")), "[]")
	equal(t, "later than now", h.sh("nexusd audit --json --since 2100-01-01"), "[]\n")
}
