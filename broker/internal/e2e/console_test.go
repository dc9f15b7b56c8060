package e2e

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
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

func (r response) says(t *testing.T, status int, words ...string) {
	t.Helper()
	contains(t, r.body, words...)
	equal(t, "the status", r.status, status)
}

// follow gets the page that an answer redirects to.
func (v *visitor) follow(resp response) string {
	v.t.Helper()
	equal(v.t, "a redirect, not "+resp.body, resp.status, http.StatusSeeOther)
	return v.get(resp.header.Get("Location")).body
}

func TestAPluginsPageIsFramedForTheSignedInOwnerAlone(t *testing.T) {
	t.Parallel()
	w := &realHost{world: newWorld(t)}
	w.mustInstall(alpha)
	v := w.newOwner()
	for _, secret := range []string{"", apiToken, w.token} {
		equal(t, "without a sign-in", w.as(secret).get("/plugins/alpha/a?b=c").header.Get("Location"),
			"/console/sign-in?next=%2Fplugins%2Falpha%2Fa%3Fb%3Dc")
	}
	equal(t, "after one", v.get("/console/sign-in?next=%2Fplugins%2Falpha%2Fa%3Fb%3Dc").header.Get("Location"),
		"/plugins/alpha/a?b=c")
	equal(t, "no page", v.get("/console/sign-in?next=%2Falpha%2Fowner%2Fx").header.Get("Location"), "/console")
	contains(t, v.get("/console").body, `<a href="/plugins/alpha">Fixture`)

	shown := v.submit("/plugins/alpha", "text", "typed")
	told := regexp.MustCompile(`id="told">(.*?)</p>`).FindStringSubmatch(shown.body)[1]
	contains(t, told, "owner", "text:[typed]")
	lacks(t, told, v.csrf, "nexusd_sign_in")
	contains(t, shown.body, `<form method="POST"><input type="hidden" name="csrf_token" value="`+v.csrf,
		`other.example/"></form>`)
	contains(t, shown.header.Get("Content-Security-Policy"), "script-src 'nonce-", "form-action 'self'")
	equal(t, "a form without the token", v.postForm("/plugins/alpha", form("text", "forged")).status,
		http.StatusForbidden)

	contains(t, v.follow(v.submit("/plugins/alpha/done", "text", "a\r\nb")), "&lt;b&gt;Kept&lt;/b&gt; a\nb")
	lacks(t, v.get("/plugins/alpha").body, "Kept")
	v.get("/plugins/alpha/fail").says(t, http.StatusConflict, "&lt;b&gt;No&lt;/b&gt;.")
	contains(t, v.get("/plugins/alpha/huge").body, "is over 32 MiB", `id="menu"`)

	w.manage(http.MethodPost, "/v1/plugins/alpha/disable", nil, nil)
	v.get("/plugins/alpha").says(t, http.StatusServiceUnavailable, "is not running")
}

func TestAStuckPluginHoldsItsPageUpOnlyIfTheOwnerWaits(t *testing.T) {
	t.Parallel()
	w := &realHost{world: newWorld(t, func(c *broker.Config) { c.Timing.PageTimeout = 50 * time.Millisecond })}
	w.mustInstall(alpha)
	v := w.newOwner()
	v.get("/plugins/alpha/stuck?a=b").says(t, http.StatusGatewayTimeout, "did not answer within 50ms",
		`href="/plugins/alpha/stuck?a=b&amp;wait=yes"`, `id="menu"`)
	v.get("/plugins/alpha/slow?wait=yes").says(t, http.StatusOK, `id="told"`)
	v.submit("/plugins/alpha/slow").says(t, http.StatusOK, `id="told"`)
}

func TestTheSettingsFormKeepsSecretsAndWhatWasTyped(t *testing.T) {
	t.Parallel()
	w := &realHost{world: newWorld(t)}
	w.mustInstall(alpha)
	v := w.newOwner()
	stored := func() string { return w.as(apiToken).get("/v1/plugins/alpha/settings").body }
	for _, page := range []string{"/plugins/alpha", "/console/plugins/alpha"} {
		save := func(colour, limits, key string, more ...string) response {
			return v.submit(page, append(more, "do", "nexus-settings", "field.colour", colour, "field.limits", limits,
				"field.key", key)...)
		}
		lacks(t, v.follow(save("<red>", `{"a": 1}`, "planted-key")), "planted-key", "<red>")
		refused := save("brown", `{"a": 2}`, "planted-too").body
		contains(t, html.UnescapeString(refused), `value="brown"`, `{"a": 2}`, `class="problem" role="alert"`)
		lacks(t, refused, "planted-too")
		contains(t, save("green", "{", "").body, "Limits must be JSON")
		v.follow(save("green", `{"a":1}`, ""))
		contains(t, stored(), `"colour":"green"`, `"limits":{"a":1}`, `"key":true`)
		v.follow(save("", "", "", "forget", "key"))
		contains(t, stored(), `"key":false`)
		lacks(t, stored(), "green")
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
	w := &realHost{world: newWorld(t)}
	w.mustInstall(alpha)
	n, v := w.newNode("n", serving(echo)), w.newOwner()
	save := func(page, opened string, edits ...string) response {
		return v.submit(page, append(edits, asOpened(opened)...)...) // the first value of a field counts
	}

	nodePage := "/console/nodes/" + n.NodeID
	equal(t, "the page of a name", v.get("/console/nodes/n").header.Get("Location"), nodePage)
	w.change("n", fleet.Change{AddTags: []string{"kept", "prod", "twice"}})
	opened := v.get(nodePage).body
	w.change("n", fleet.Change{Name: new("renamed"), AddTags: []string{"fresh"}, RemoveTags: []string{"prod", "twice"}})
	refused := save(nodePage, opened, "do", "save", "tags", "a/b").body
	contains(t, v.follow(save(nodePage, refused, "do", "save", "tags", "kept, prod, mine")),
		`name="name" value="renamed"`, `name="tags" value="fresh, kept, mine"`)

	const settings = "/v1/plugins/alpha/settings"
	w.manage(http.MethodPatch, settings, map[string]string{"colour": "green"}, nil)
	opened = v.get("/plugins/alpha").body
	w.manage(http.MethodPatch, settings, map[string]string{"colour": "red"}, nil)
	refused = save("/plugins/alpha", opened, "do", "nexus-settings", "field.limits", "{").body
	contains(t, refused, `data-guard="unsaved"`)
	v.follow(save("/plugins/alpha", refused, "do", "nexus-settings", "field.limits", `{"a":2}`))
	contains(t, w.as(apiToken).get(settings).body, `"colour":"red"`, `"limits":{"a":2}`)
}

func TestAPagesErrorSendsNobodyToATerminal(t *testing.T) {
	t.Parallel()
	v := newWorld(t).newOwner()
	for words, shown := range map[string]response{
		"No node has":        v.get("/console/nodes/gone"),
		"No plugin is named": v.get("/console/plugins/gone"),
		"No token has":       v.submit("/console/access", "do", "revoke", "id", "gone"),
		"No sign-in has":     v.submit("/console/account", "do", "end", "id", "gone"),
		"may have expired":   v.submit("/console/activity", "do", "deny", "id", "gone"),
	} {
		contains(t, shown.body, words)
		lacks(t, shown.body, "&#34;nexusd ")
	}
}

func TestATrialSendsWhatWasTypedAndKeepsANodesWordsText(t *testing.T) {
	t.Parallel()
	const mark = `<i x="1">`
	w, typed := newWorld(t), echo
	typed.Description = mark
	typed.InputSchema = []byte(`{"type":"object","properties":{"s":{"type":"string","description":` + encode(mark) +
		`},"n":{"type":["integer","null"]},` +
		`"b":{"type":"boolean"},"e":{"enum":[` + encode(mark) +
		`,1]},"list":{"type":"array","items":{}},"do":{"type":"string"},"unset":{"type":"string"}}}`)
	n := w.newNode("n", serving(typed, agentlink.Tool{
		Name: "odd", InputSchema: []byte(`{"type":"object"}`), Description: mark, Handler: echo.Handler,
	}))
	w.newToken(api.TokenRequest{Name: mark}).call("echo", `{"node_id":"n"}`).text(t)
	w.change("n", fleet.Change{Name: new(mark)})
	v := w.newOwner()
	call := func(fields ...string) string {
		return v.submit("/console/tools/echo", append(fields, "do", "call", "field.node_id", encode(n.NodeID))...).body
	}
	result := call("field.s", mark+"\r\n2", "field.n", "12345678901234567890", "field.b", "false", "field.e", "1",
		"field.list", " [1] ", "field.do", "x", "field.unset", "", "more", `{"extra":null}`)
	sent := regexp.MustCompile(`(?s)id="result".*?<code>(.*?)</code>`).FindStringSubmatch(result)[1]
	equal(t, "the arguments", strings.Join(strings.Fields(html.UnescapeString(sent)), ""),
		`{"extra":null,"s":"<ix=\"1\">\n2","n":12345678901234567890,"b":false,"e":1,"list":[1],"do":"x"}`)
	contains(t, call("field.list", "[1,", "field.s", "kept"), "list must be JSON", "kept</textarea>")

	for _, page := range []string{
		"", "/tools", "/tools/echo", "/activity", "/nodes", "/nodes/" + n.NodeID, "/access", "/access/token",
		"/pair/arrivals",
	} {
		shown := v.get("/console" + page)
		shown.says(t, http.StatusOK, "&lt;i x=")
		lacks(t, shown.body+result, "<i x")
	}
	v.get("/console/tools/none").says(t, http.StatusNotFound, "No node or plugin has a tool")
	v.get("/console/none").says(t, http.StatusNotFound, "no such page")
}

func TestActivityPagesThroughEveryRecordOnce(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	v := w.newOwner()
	const calls = 120
	for i := range calls {
		w.call(fmt.Sprint("missing_", i), "{}")
	}
	next, pages := "/console/activity?action=call&outcome=failed", 0
	for want := calls - 1; next != ""; pages++ {
		body := v.get(next).body
		for _, found := range regexp.MustCompile(`missing_(\d+)`).FindAllStringSubmatch(body, -1) {
			equal(t, "the next record", found[1], fmt.Sprint(want))
			want--
		}
		next = ""
		if want >= 0 {
			next = html.UnescapeString(regexp.MustCompile(`href="([^"]+)">Older`).FindStringSubmatch(body)[1])
		}
	}
	equal(t, "pages", pages, 3)
	contains(t, v.get("/console/activity?who=nobody").body, "Nothing fits this filter")
	contains(t, v.get("/console").body, "<small>Errors</small><strong>120</strong>")
}

func TestAFormsTokenGetsOnlyWhatWasTicked(t *testing.T) {
	t.Parallel()
	w := &realHost{world: newWorld(t)}
	w.mustInstall(alpha)
	n, v := w.newNode("n", serving(echo)), w.newOwner()
	contains(t, v.submit("/console/access/token", "do", "create", "name", "mine", "level", "full", "reach",
		"some").body, "Tick at least one", `value="mine"`)
	contains(t, v.submit("/console/access/token", "do", "create", "name", "mine", "level", "read", "reach", "some",
		"node", n.NodeID, "tools", "echo, a*").body, "nxm_")
	listed := w.as(apiToken).get("/v1/tokens").body
	contains(t, listed,
		`"name":"mine","nodes":["`+n.NodeID+`"],"tools":["echo","a*"],"read_only":true,"approve":false,"created_at"`)
	id := regexp.MustCompile(`"id":"(\w+)","name":"mine"`).FindStringSubmatch(listed)[1]
	lacks(t, v.follow(v.submit("/console/access", "do", "revoke", "id", id)), "mine")
	equal(t, "who did it", w.audited("action=token.revoke")[0].Who, "admin")
	for _, id := range []string{"", "..", "a/b"} {
		equal(t, "revoking "+id, v.submit("/console/access", "do", "revoke", "id", id).status/100, 4)
	}
}
