package console

import (
	"fmt"
	"html"
	"net/http"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestAPluginsPageIsFramedForTheSignedInOwnerAlone(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.Install(testbed.Alpha)
	web := b.SignInOwner()
	for _, secret := range []string{"", testbed.APIToken, b.Token} {
		check.Equal(t, "without a sign-in", b.WithToken(secret).Get("/plugins/alpha/a?b=c").Header.Get("Location"),
			"/console/sign-in?next=%2Fplugins%2Falpha%2Fa%3Fb%3Dc")
	}
	check.Equal(t, "after one", web.Get("/console/sign-in?next=%2Fplugins%2Falpha%2Fa%3Fb%3Dc").Header.Get("Location"),
		"/plugins/alpha/a?b=c")
	check.Equal(t, "no page", web.Get("/console/sign-in?next=%2Falpha%2Fowner%2Fx").Header.Get("Location"), "/console")
	check.Contains(t, web.Get("/console").Body, `<a href="/plugins/alpha">Fixture`)

	shown := web.Submit("/plugins/alpha", "text", "typed")
	told := regexp.MustCompile(`id="told">(.*?)</p>`).FindStringSubmatch(shown.Body)[1]
	check.Contains(t, told, "owner", "text:[typed]")
	check.Lacks(t, told, web.CSRF, "nexusd_sign_in")
	check.Contains(t, shown.Body, `<form method="POST"><input type="hidden" name="csrf_token" value="`+web.CSRF,
		`other.example/"></form>`)
	check.Contains(t, shown.Header.Get("Content-Security-Policy"), "script-src 'nonce-", "form-action 'self'")
	check.Equal(t, "a form without the token", web.PostForm("/plugins/alpha", testbed.Form("text", "forged")).Status,
		http.StatusForbidden)

	check.Contains(t, web.Follow(web.Submit("/plugins/alpha/done", "text", "a\r\nb")), "&lt;b&gt;Kept&lt;/b&gt; a\nb")
	check.Lacks(t, web.Get("/plugins/alpha").Body, "Kept")
	web.Get("/plugins/alpha/fail").Contains(t, http.StatusConflict, "&lt;b&gt;No&lt;/b&gt;.")
	check.Contains(t, web.Get("/plugins/alpha/huge").Body, "is over 32 MiB", `id="menu"`)

	b.Manage(http.MethodPost, "/v1/plugins/alpha/disable", nil, nil)
	web.Get("/plugins/alpha").Contains(t, http.StatusServiceUnavailable, "is not running")
}

func TestAStuckPluginHoldsItsPageUpOnlyIfTheOwnerWaits(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, func(c *broker.Config) { c.Timing.PageTimeout = 50 * time.Millisecond })
	b.Install(testbed.Alpha)
	web := b.SignInOwner()
	web.Get("/plugins/alpha/stuck?a=b").Contains(t, http.StatusGatewayTimeout, "did not answer within 50ms",
		`href="/plugins/alpha/stuck?a=b&amp;wait=yes"`, `id="menu"`)
	web.Get("/plugins/alpha/slow?wait=yes").Contains(t, http.StatusOK, `id="told"`)
	web.Submit("/plugins/alpha/slow").Contains(t, http.StatusOK, `id="told"`)
}

func TestAPluginThatSeesItsPagesDeadlineFirstIsShownAsSlow(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, func(c *broker.Config) { c.Timing.PageTimeout = 2 * time.Second })
	b.Install(testbed.Alpha)
	b.SignInOwner().Get("/plugins/alpha/gives-up").Contains(t, http.StatusGatewayTimeout, "did not answer within 2s")
}

func TestTheSettingsFormKeepsSecretsAndWhatWasTyped(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.Install(testbed.Alpha)
	web := b.SignInOwner()
	stored := func() string { return b.WithToken(testbed.APIToken).Get("/v1/plugins/alpha/settings").Body }
	for _, page := range []string{"/plugins/alpha", "/console/plugins/alpha"} {
		save := func(colour, limits, key string, more ...string) testbed.Response {
			return web.Submit(page, append(more, "do", "nexus-settings", "field.colour", colour, "field.limits", limits,
				"field.key", key)...)
		}
		check.Lacks(t, web.Follow(save("<red>", `{"a": 1}`, "planted-key")), "planted-key", "<red>")
		refused := save("brown", `{"a": 2}`, "planted-too").Body
		check.Contains(t, html.UnescapeString(refused), `value="brown"`, `{"a": 2}`, `class="problem" role="alert"`)
		check.Lacks(t, refused, "planted-too")
		check.Contains(t, save("green", "{", "").Body, "Limits must be JSON")
		web.Follow(save("green", `{"a":1}`, ""))
		check.Contains(t, stored(), `"colour":"green"`, `"limits":{"a":1}`, `"key":true`)
		web.Follow(save("", "", "", "forget", "key"))
		check.Contains(t, stored(), `"key":false`)
		check.Lacks(t, stored(), "green")
	}
}

// asOpened has the fields that a page's forms hold before anything is typed, but for boxes to tick.
func asOpened(page string) (fields []string) {
	for _, found := range regexp.MustCompile(`<input (?:type="hidden" )?name="([^"]+)" value="([^"]*)"`).
		FindAllStringSubmatch(page, -1) {
		fields = append(fields, found[1], html.UnescapeString(found[2]))
	}
	return fields
}

func TestAnOldTabSavesOnlyWhatWasChangedInIt(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.Install(testbed.Alpha)
	n := b.NewNode("n", testbed.WithTools(mock.Echo))
	web := b.SignInOwner()
	save := func(page, opened string, edits ...string) testbed.Response {
		return web.Submit(page, append(edits, asOpened(opened)...)...) // the first value of a field counts
	}

	nodePage := "/console/nodes/" + n.NodeID
	check.Equal(t, "the page of a name", web.Get("/console/nodes/n").Header.Get("Location"), nodePage)
	b.ChangeNode("n", fleet.Change{AddTags: []string{"kept", "prod", "twice"}})
	opened := web.Get(nodePage).Body
	b.ChangeNode("n",
		fleet.Change{Name: new("renamed"), AddTags: []string{"fresh"}, RemoveTags: []string{"prod", "twice"}})
	refused := save(nodePage, opened, "do", "save", "tags", "a/b").Body
	check.Contains(t, web.Follow(save(nodePage, refused, "do", "save", "tags", "kept, prod, mine")),
		`name="name" value="renamed"`, `name="tags" value="fresh, kept, mine"`)

	const settings = "/v1/plugins/alpha/settings"
	b.Manage(http.MethodPatch, settings, map[string]string{"colour": "green"}, nil)
	opened = web.Get("/plugins/alpha").Body
	b.Manage(http.MethodPatch, settings, map[string]string{"colour": "red"}, nil)
	refused = save("/plugins/alpha", opened, "do", "nexus-settings", "field.limits", "{").Body
	check.Contains(t, refused, `data-guard="unsaved"`)
	web.Follow(save("/plugins/alpha", refused, "do", "nexus-settings", "field.limits", `{"a":2}`))
	check.Contains(t, b.WithToken(testbed.APIToken).Get(settings).Body, `"colour":"red"`, `"limits":{"a":2}`)
}

func TestAPagesErrorSendsNobodyToATerminal(t *testing.T) {
	t.Parallel()
	web := testbed.NewBroker(t).SignInOwner()
	for words, shown := range map[string]testbed.Response{
		"No node has":        web.Get("/console/nodes/gone"),
		"No plugin is named": web.Get("/console/plugins/gone"),
		"No token has":       web.Submit("/console/access", "do", "revoke", "id", "gone"),
		"No sign-in has":     web.Submit("/console/account", "do", "end", "id", "gone"),
		"may have expired":   web.Submit("/console/activity", "do", "deny", "id", "gone"),
	} {
		check.Contains(t, shown.Body, words)
		check.Lacks(t, shown.Body, "&#34;nexusd ")
	}
}

func TestAToolsFormSendsWhatWasTypedAndEscapesANodesText(t *testing.T) {
	t.Parallel()
	const mark = `<i x="1">`
	b := testbed.NewBroker(t)
	typed := mock.Echo
	typed.Description = mark
	typed.InputSchema = []byte(`{"type":"object","properties":{"s":{"type":"string","description":` +
		must.Encode(mark) + `},"n":{"type":["integer","null"]},` +
		`"b":{"type":"boolean"},"e":{"enum":[` + must.Encode(mark) +
		`,1]},"list":{"type":"array","items":{}},"do":{"type":"string"},"unset":{"type":"string"}}}`)
	n := b.NewNode("n", testbed.WithTools(typed, agentlink.Tool{
		Name: "odd", InputSchema: []byte(`{"type":"object"}`), Description: mark, Handler: mock.Echo.Handler,
	}))
	b.NamedToken(mark).Call("echo", `{"node_id":"n"}`).Text(t)
	b.ChangeNode("n", fleet.Change{Name: new(mark)})
	web := b.SignInOwner()
	call := func(fields ...string) string {
		return web.Submit("/console/tools/echo",
			append(fields, "do", "call", "field.node_id", must.Encode(n.NodeID))...).Body
	}
	result := call("field.s", mark+"\r\n2", "field.n", "12345678901234567890", "field.b", "false", "field.e", "1",
		"field.list", " [1] ", "field.do", "x", "field.unset", "", "more", `{"extra":null}`)
	sent := regexp.MustCompile(`(?s)id="result".*?<code>(.*?)</code>`).FindStringSubmatch(result)[1]
	check.Equal(t, "the arguments", strings.Join(strings.Fields(html.UnescapeString(sent)), ""),
		`{"extra":null,"s":"<ix=\"1\">\n2","n":12345678901234567890,"b":false,"e":1,"list":[1],"do":"x"}`)
	check.Contains(t, call("field.list", "[1,", "field.s", "kept"), "list must be JSON", "kept</textarea>")

	for _, page := range []string{
		"", "/tools", "/tools/echo", "/activity", "/nodes", "/nodes/" + n.NodeID, "/access", "/access/token",
		"/pair/arrivals", "/tool-preview",
	} {
		shown := web.Get("/console" + page)
		shown.Contains(t, http.StatusOK, "&lt;i x=")
		check.Lacks(t, shown.Body+result, "<i x")
	}
	web.Get("/console/tools/none").Contains(t, http.StatusNotFound, "No node or plugin has a tool")
	web.Get("/console/none").Contains(t, http.StatusNotFound, "no such page")
}

func TestActivityPagesThroughEveryRecordOnce(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	web := b.SignInOwner()
	const calls = 120
	for i := range calls {
		b.Call(fmt.Sprint("missing_", i), "{}")
		b.KeepAuditOrder()
	}
	next := "/console/activity?action=call&outcome=failed"
	pages := 0
	for want := calls - 1; next != ""; pages++ {
		body := web.Get(next).Body
		for _, found := range regexp.MustCompile(`missing_(\d+)`).FindAllStringSubmatch(body, -1) {
			check.Equal(t, "the next record", found[1], fmt.Sprint(want))
			want--
		}
		next = ""
		if want >= 0 {
			next = html.UnescapeString(regexp.MustCompile(`href="([^"]+)">Older`).FindStringSubmatch(body)[1])
		}
	}
	check.Equal(t, "pages", pages, 3)
	check.Contains(t, web.Get("/console/activity?who=nobody").Body, "Nothing fits this filter")
	check.Contains(t, web.Get("/console").Body, "<small>Errors</small><strong>120</strong>")
}

func TestAFormsTokenGetsOnlyWhatWasTicked(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.Install(testbed.Alpha)
	n := b.NewNode("n", testbed.WithTools(mock.Echo))
	web := b.SignInOwner()
	check.Contains(t,
		web.Submit("/console/access/token", "do", "create", "name", "mine", "level", "full", "reach", "some").Body,
		"Tick at least one", `value="mine"`)
	check.Contains(t, web.Submit("/console/access/token", "do",
		"create", "name", "mine", "level", "read", "reach", "some", "node", n.NodeID, "tools", "echo, a*").Body, "nxm_")
	listed := b.WithToken(testbed.APIToken).Get("/v1/tokens").Body
	check.Contains(t, listed,
		`"nodes":["`+n.NodeID+`"],"tools":["echo","a*"],"read_only":true,"approve":false,"created_at"`)
	id := regexp.MustCompile(`"id":"(\w+)","name":"mine"`).FindStringSubmatch(listed)[1]
	check.Lacks(t, web.Follow(web.Submit("/console/access", "do", "revoke", "id", id)), "mine")
	check.Equal(t, "who did it", b.AuditRecords("action=token.revoke")[0].Who, "admin")
	for _, id := range []string{"", "..", "a/b"} {
		check.Equal(t, "revoking "+id, web.Submit("/console/access", "do", "revoke", "id", id).Status/100, 4)
	}
}

func TestAFormIsHeldToTheRulesOfAJSONBody(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, func(c *broker.Config) { c.Limits.RequestBytes = 8 << 10 })
	n := b.NewNode("n", testbed.WithTools(mock.Echo))
	web := b.SignInOwner()
	create := func(name, tools string) string {
		return web.Submit("/console/access/token", "do", "create", "name", name, "reach", "all", "tools", tools).Body
	}

	check.Contains(t, create("a\xff", ""), "nxm_", "a\ufffd")
	nodePage := "/console/nodes/" + n.NodeID
	check.Contains(t, web.Follow(web.Submit(nodePage, "do", "save", "name", "b\xff")), "value=\"b\ufffd\"")

	// This list fits a form, but is twice as long in JSON.
	long := strings.Repeat("a ", 3000)
	check.Contains(t, create("long", long), "over the limit of 8192 bytes")
	check.Contains(t, web.Submit(nodePage, "do", "save", "tags", strings.Repeat("\x01", 2000)).Body,
		"over the limit of 8192 bytes")
}
