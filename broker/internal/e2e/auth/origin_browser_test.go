//go:build browser

package auth

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/browser"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// browserClient leaves in window.outcome what a page could do. It takes the broker's URL, a token and a download link.
const browserClient = `<link rel="icon" href="data:,"><script type="module">
const [broker, token, link] = %s;
const post = (method, headers) => fetch(broker + "/mcp", {
	method: "POST", headers: {"Content-Type": "application/json", ...headers},
	body: JSON.stringify({jsonrpc: "2.0", id: 1, method, params: {protocolVersion: "2025-06-18"}}),
});
const signedIn = {Authorization: "Bearer " + token, "Mcp-Param-Region": "north"};
try {
	const challenge = (await post("initialize", {})).headers.get("WWW-Authenticate");
	const session = {...signedIn, "Mcp-Session-Id": (await post("initialize", signedIn)).headers.get("Mcp-Session-Id")};
	const {result} = await (await post("tools/list", session)).json();
	const part = await fetch(link, {headers: {Range: "bytes=2-5"}});
	const ended = await fetch(broker + "/mcp", {method: "DELETE", headers: session});
	const management = await fetch(broker + "/v1/nodes").then(() => "read", () => "blocked");
	window.outcome = [challenge.split(" ")[0], result.tools[0].name, part.headers.get("Content-Range"), ended.ok,
		management].join();
} catch (error) {
	window.outcome = error.name;
}
</script>`

func TestInABrowserOnlyAListedOriginIsAClient(t *testing.T) {
	t.Parallel()
	var page string
	serve := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/html")
		fmt.Fprint(w, page)
	})
	listed, other := httptest.NewUnstartedServer(serve), httptest.NewUnstartedServer(serve)
	defer listed.Close()
	defer other.Close()
	b := testbed.NewBroker(t, func(c *broker.Config) {
		c.AllowedOrigins = []string{"http://" + listed.Listener.Addr().String()}
	})
	b.NewNodeWithFile(b.URL, "f", 10)
	page = fmt.Sprintf(browserClient, must.Encode([]string{b.URL, b.Token, b.Publish("f").URL}))
	listed.Start()
	other.Start()
	tab := browser.NewTab(t, "blocked by CORS policy")
	tab.Open(listed.URL)
	tab.AwaitValue("window.outcome ?? ''", "Bearer,agentdock_context,bytes 2-5/10,true,blocked")
	tab.Open(other.URL)
	tab.AwaitValue("window.outcome ?? ''", "TypeError")
}
