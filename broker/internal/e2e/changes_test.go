package e2e

import (
	"io"
	"net/http"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

// stream is a response that is read as it comes.
type stream struct {
	*transcript
	ended <-chan struct{}
}

func (c client) stream(method, body string, headers ...string) stream {
	c.t.Helper()
	resp := value(c.open(c.t.Context(), method, "/mcp", body, headers...)) //nolint:bodyclose // its reader does
	equal(c.t, "the stream's status", resp.StatusCode, http.StatusOK)
	read := &transcript{}
	return stream{read, async(func() struct{} {
		defer resp.Body.Close()
		_, _ = io.Copy(read, resp.Body) // the tests judge what arrived
		return struct{}{}
	})}
}

func (c client) listen(notifications string) stream {
	body := rpc(`"L"`, "subscriptions/listen", `{"notifications":`+notifications+`,`+modernMeta+`}`)
	return c.stream(http.MethodPost, body,
		append(modernHeaders("subscriptions/listen", ""), "Accept", "text/event-stream")...)
}

func (s stream) count(what string) int { return strings.Count(s.String(), what) }

const toolsChanged = "notifications/tools/list_changed"

func TestListChangesReachBothErasAndOnlyWhomTheyConcern(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	narrowed := h.as(h.newToken("narrowed --tool recall_read"))
	streams := []stream{
		h.listen(`{"toolsListChanged":true,"promptsListChanged":true}`), h.stream(http.MethodGet, "", h.begin("{}")...),
	}
	unconcerned, unasked := narrowed.listen(`{"toolsListChanged":true}`), h.listen(`{}`)
	streams[0].await(t,
		`{"notifications":{"toolsListChanged":true},"_meta":{"io.modelcontextprotocol/subscriptionId":"L"}}`)
	for _, change := range []func(){
		func() {
			h.pair("n")
			h.start("agentlink run -- " + serverCommand())
			h.awaitNames(besideBundled(sdkTools))
		},
		func() { h.call("grow", `{"node_id":"n"}`).text(t) },
		func() { h.sh("nexusd plugin disable workflow") },
		func() { h.sh("nexusd plugin enable workflow") },
		func() { h.sh("nexusd node remove n") },
	} {
		before := []int{streams[0].count(toolsChanged), streams[1].count(toolsChanged)}
		change()
		eventually(t, "a notification in each era", func() bool {
			return streams[0].count(toolsChanged) > before[0] && streams[1].count(toolsChanged) > before[1]
		})
	}
	lacks(t, unconcerned.String()+unasked.String(), toolsChanged)

	h.sh("nexusd token revoke narrowed")
	receive(t, unconcerned.ended)
	equal(t, "a stop with streams open", h.broker.end(syscall.SIGTERM), 0)
	receive(t, streams[0].ended)
	contains(t, streams[0].String(), `"id":"L","result":{`)
}

func TestALegacySubscriptionOutlivesTheBrokerAndTheNode(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	n := w.newRichNode(child("s", "rich-legacy"))
	session := w.at("n", "s").begin("{}")
	contains(t, w.at("n", "s").post(rpc("1", "resources/subscribe", `{"uri":"`+noteURI+`"}`), session...).body,
		`"result":{}`)
	w.stop()
	w.start()
	w.awaitOnline("n", true)
	told := w.at("n", "s").stream(http.MethodGet, "", session...)
	told.await(t, toolsChanged) // what it last listed is not known
	w.awaitCounts("subscribed 1, held 0, released 0")

	n.stop()
	n.serve(n.config)
	told.await(t, noteURI) // it may have changed meanwhile
	w.call("secret_tool", `{"node_id":"n"}`).text(t)
	eventually(t, "the update itself", func() bool { return told.count(noteURI) == 2 })
	equal(t, "DELETE", w.at("n", "s").do(http.MethodDelete, "/mcp", "", session...).status, http.StatusNoContent)
	receive(t, told.ended)
	w.awaitCounts("subscribed 0, held 0, released 0")
}

func TestStreamsTakeNoPlaceFromCallsAndEndWithTheirToken(t *testing.T) {
	t.Parallel()
	w := newWorld(t, func(c *broker.Config) { c.Limits.NodeCalls = 1 })
	w.newRichNode(child("s", "rich"))
	brief := w.newToken(api.TokenRequest{Name: "brief", ExpiresAt: time.Now().Add(3 * time.Second)})
	expiring := brief.listen(`{}`)
	w.at("n", "s").listen(`{"resourceSubscriptions":["`+noteURI+`"]}`).await(t,
		`"resourceSubscriptions":["`+noteURI+`"]`)
	w.awaitCounts("subscribed 1, held 0, released 0")
	receive(t, expiring.ended)
}
