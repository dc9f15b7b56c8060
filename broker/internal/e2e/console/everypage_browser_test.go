//go:build browser

package console

import (
	"net/url"
	"regexp"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/browser"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func startLaptop(d *testbed.Daemon) {
	d.Pair("laptop")
	d.Sh("mkdir shared; echo text >shared/notes.txt")
	d.Start("agentlink run --share-write shared --allow-remote-manage")
	check.Eventually(d.T, "the node", func() bool { return strings.Contains(d.Sh("nexusd node list"), "online") })
}

// item is the part of a path that tells one item of a list from another.
var item = regexp.MustCompile(`^(/console/(?:tools|plugins|nodes|access/edit)|/live/chat)/.*`)

func TestInABrowserEveryPageFollowsChangesAndFitsAPhone(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	startLaptop(d)
	long := strings.Repeat("unbroken", 12) + strings.Repeat(" It goes on and on.", 20)
	d.Sh("nexusd node describe laptop '" + long + "'; nexusd node tag laptop lab home-office")
	d.Sh("nexusd mcp add laptop counter --description '" + strings.Repeat(long, 4) + "' -- " + mock.ServerCommand())
	d.Sh("nexusd tool describe whoami '" + strings.Repeat(long, 4) + "'; echo value | nexusd vault set GEMINI_API_KEY")
	newAgentDockRuntime(d.Client, must.Decode[admin.Pairing](d.Sh("nexusd pair --json")).Code, "studio").Connect()
	d.AgentSender(d.InviteAgent("create ada"))("ada", long)
	d.InviteAgent("create bob")
	editor := d.WithToken(d.NewToken("editor --approve"))
	editor.Call("list_dir", `{"node_id":"laptop"}`).Text(t)
	held := editor.CallAsync("recall_write", `{"target":"markdown","action":"delete","confirmed":true,`+
		`"path":"recall/none.md","content":"`+strings.Repeat(long, 40)+`"}`)

	tab := browser.NewOwnersTab(d)
	tab.Await("1 waiting", "editor wants to call")
	check.Equal(t, "the badge and the buttons are in the first screen", evaluate(tab, `return [
		...document.querySelectorAll("#waiting a, #approvals button")].filter((control) =>
			control.checkVisibility() && control.getBoundingClientRect().bottom < innerHeight).length`), "4")

	queue := []string{
		"/console", "/console/tools/whoami", "/console/mcp?node=laptop", "/console/files?node=laptop",
		"/console/tasks?node=studio", "/console/skills?node=studio",
	}
	seen := map[string]bool{}
	for ; len(queue) > 0; queue = queue[1:] {
		kind := item.ReplaceAllString(must.Get(url.Parse(queue[0])).Path, "$1/item")
		if seen[kind] {
			continue
		}
		seen[kind] = true
		tab.Open(d.URL + queue[0])
		tab.AwaitValue(`document.querySelector("#asking")`, nil)
		check.Equal(t, queue[0]+" follows", evaluate(tab, `return "live" in main.dataset`), "true")
		tab.Fits("page " + kind)
		queue = append(queue, must.Decode[[]string](evaluate(tab, `return [...document.links]
			.filter((link) => link.origin === location.origin && !link.pathname.startsWith("/v1/") && !link.download)
			.map((link) => link.pathname + link.search)`))...)
	}
	for _, kind := range []string{"/console/mcp/edit", "/live/vault/key", "/evolution/stage3"} {
		check.Equal(t, "the walk reached "+kind, seen[kind], true)
	}
	tab.Menu("Activity")
	tab.Press("Deny")
	check.Receive(t, held)
}

func TestInABrowserChangesFromElsewhereArriveAndLeaveWhatIsTyped(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	startLaptop(d)
	tab := browser.NewOwnersTab(d)
	for _, step := range []struct{ page, field, command, shows string }{
		{"/console/access", "", "nexusd token create from-afar", "from-afar"},
		{"/live/vault", "[name=value]", "echo value | nexusd vault set FROM_AFAR", "FROM_AFAR"},
		{"/console/mcp?node=laptop", "", "nexusd mcp add laptop counter -- " + mock.ServerCommand(), "counter"},
		{
			"/console/mcp/server?node=laptop&name=counter", "[name=value]",
			"echo value | nexusd mcp env set laptop counter FROM_AFAR", "FROM_AFAR",
		},
		{"/console/nodes/laptop", "[name=description]", "nexusd node rename laptop from-afar", "from-afar"},
	} {
		tab.Open(d.URL + step.page)
		tab.AwaitValue(`document.querySelector("#asking")`, nil)
		if step.field != "" {
			tab.Fill(step.field, "half a")
		}
		d.Sh(step.command)
		tab.Await(step.shows)
		if step.field != "" {
			tab.AwaitValue(`document.activeElement.value`, "half a")
		}
	}
}

func TestInABrowserARefusalStandsBesideItsFieldAndNothingTypedIsLost(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.Pair("laptop")
	tab := browser.NewOwnersTab(d)
	const beside = `[document.activeElement.name, document.activeElement.value,
		document.querySelector("label:has([aria-invalid]) + .problem")?.id]`
	const asksBeforeLeaving = `!dispatchEvent(new Event("beforeunload", {cancelable: true}))`
	tab.Open(d.URL + "/console/nodes/laptop")
	tab.AwaitValue(asksBeforeLeaving, false)
	tab.Fill("[name=description]", "For travel", "[name=tags]", "home office")
	tab.AwaitValue(asksBeforeLeaving, true)
	tab.Press("Save")
	tab.Shows("has a space")
	tab.AwaitValue(beside, []string{"tags", "home office", "refusal"})
	tab.AwaitValue(`document.querySelector("[name=description]").value`, "For travel")
	tab.AwaitValue(asksBeforeLeaving, true)

	d.Sh("echo value | nexusd vault set TAKEN")
	tab.Open(d.URL + "/live/vault")
	tab.Fill("[name=name]", "TAKEN", "[name=value]", "planted-value")
	tab.Click("Store the key")
	tab.Shows("has a key named")
	tab.AwaitValue(beside, []string{"name", "TAKEN", "refusal"})
	tab.AwaitValue(`[document.querySelector("[name=value]").value, sessionStorage.length]`, []any{"planted-value", 0})
	tab.Set("[name=name]", "FREE")
	tab.Press("Store the key")
	tab.Await("FREE is stored")

	// This plugin's page neither names the field nor renders its text again.
	tab.Open(d.URL + "/notify")
	tab.Fill("[name=name]", "phone", "[name=url]", "ftp://127.0.0.1/topic")
	tab.Press("Add")
	tab.AwaitValue(`[document.querySelector("#add .problem") !== null, document.querySelector("[name=url]").value,
		sessionStorage.length]`, []any{true, "ftp://127.0.0.1/topic", 0})
}

func TestInABrowserEditingAServerChangesOnlyWhatWasEdited(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	startLaptop(d)
	d.Sh("nexusd mcp add laptop s --disabled --description 'One.\nTwo.' -- serve 'a \"b\"' '' 'c\nd'")
	tab := browser.NewOwnersTab(d)
	tab.Open(d.URL + "/console/mcp/edit?node=laptop&name=s")
	tab.Press("Save")
	tab.Await("Nothing was changed")
}

func TestInABrowserAPageTellsTheBrokerHowLongItHasBeenLeftAlone(t *testing.T) {
	t.Parallel()
	tab := browser.NewOwnersTab(testbed.NewDaemon(t))
	evaluate(tab, `const [send, now] = [fetch, Date.now];
		Date.now = () => now() + 7200e3;
		window.fetch = (url, request) => {
			window.idleHours = Math.floor(request.headers["X-Console-Idle"] / 3600);
			return send(url, request);
		};
		return true`)
	tab.AwaitValue(`window.idleHours ?? null`, 2)
	tab.PressEnter()
	tab.AwaitValue(`idleHours`, 0)
}
