//go:build browser

package console

import (
	"fmt"
	"strings"
	"testing"

	"github.com/chromedp/cdproto/input"
	"github.com/chromedp/cdproto/runtime"
	"github.com/chromedp/chromedp"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/browser"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// evaluate runs a script that may use await, and returns its result as JSON.
func evaluate(tab browser.Tab, script string) string {
	tab.T.Helper()
	got := must.Get(chromedp.Call(tab.Ctx, runtime.Evaluate, runtime.EvaluateParams{
		Expression: "(async () => {" + script + "})()", AwaitPromise: new(true), ReturnByValue: new(true),
	}))
	if got.ExceptionDetails != nil {
		tab.T.Fatal(must.Encode(got.ExceptionDetails))
	}
	return string(got.Result.Value)
}

type point struct{ X, Y float64 }

func middleOf(tab browser.Tab, selector string) point {
	return must.Decode[point](evaluate(tab, fmt.Sprintf(`const box = document.querySelector(%q).getBoundingClientRect();
		return {X: box.x + box.width / 2, Y: box.y + box.height / 2}`, selector)))
}

func pointAt(tab browser.Tab, p point) {
	must.Get(chromedp.Call(tab.Ctx, input.DispatchMouseEvent,
		input.DispatchMouseEventParams{Type: "mouseMoved", X: p.X, Y: p.Y}))
}

func clickAt(tab browser.Tab, p point) { browser.Run(tab, chromedp.MouseClickXY(p.X, p.Y)) }

func TestInABrowserDenyNeverLandsOnTheNextApproval(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	tab := browser.NewOwnersTab(d)
	caller := d.WithToken(d.NewToken("asker --approve"))
	waiting := func() []struct{ ID string } {
		return must.Decode[[]struct{ ID string }](d.Sh("nexusd approval list --json"))
	}
	var calls []<-chan testbed.CallResult
	for i, name := range []string{"one", "two"} {
		calls = append(calls, caller.CallAsync("recall_write",
			`{"target":"markdown","action":"delete","path":"recall/`+name+`.md","confirmed":true}`))
		check.Eventually(t, "the approval", func() bool { return len(waiting()) == i+1 })
	}
	tab.Menu("Activity")
	tab.Await("one.md", "two.md")
	deny := middleOf(tab, "#approvals [value=deny]")
	pointAt(tab, deny)

	d.Sh("nexusd approval deny " +
		must.Decode[string](evaluate(tab, `return document.querySelector("#approvals li").id`)))
	tab.AwaitValue(`document.querySelectorAll("#approvals li").length`, 1)
	check.Equal(t, "the other Deny is in its place", middleOf(tab, "#approvals [value=deny]"), deny)
	clickAt(tab, deny)
	tab.Shows("The page changed as you pressed")
	check.Equal(t, "still waiting", len(waiting()), 1)

	tab.Press("Deny")
	for _, call := range calls {
		check.Contains(t, check.Receive(t, call).Body, "NOT_APPROVED")
	}
}

func TestInABrowserATypedValueStaysWithItsKey(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	tab := browser.NewOwnersTab(d)
	made := d.InviteAgent("create ada")
	d.AgentSender(made)("ada", "[[need-key: FIRST]]\n[[need-key: SECOND]]\n[[need-key: THIRD]]")
	card := func(key string) string { return fmt.Sprintf(`form:has([name=name][value=%s])`, key) }
	cards := func(want ...string) {
		t.Helper()
		tab.AwaitValue(`[...document.querySelectorAll(".message form")].map(form =>
			form.querySelector("[name=name]").value + "=" + (form.querySelector(".secret")?.value ?? "(lend)"))`, want)
	}
	tab.Open(d.URL + "/live/chat/ada")
	tab.Fill(card("THIRD")+" .secret", "third-value", card("SECOND")+" .secret", "second-")

	d.Sh("echo first-value | nexusd vault set FIRST")
	cards("SECOND=second-", "THIRD=third-value")
	browser.Run(tab, chromedp.KeyEvent("value")) // wherever the focus is
	cards("SECOND=second-value", "THIRD=third-value")

	d.Sh("echo from-elsewhere | nexusd vault set THIRD")
	tab.Shows("This has changed or is gone")
	cards("SECOND=second-value", "THIRD=third-value")
	browser.Run(tab, chromedp.Click(chromedp.CSS(card("SECOND")+" button")))
	tab.Await("you may now use the vault key SECOND")
	check.Contains(t, d.WithToken(made.Key).Get("/api/agents/vault/pull/SECOND").Body, "second-value")
}

// inARegion runs a script with a region of its own, and show(html), which updates that as a live update does.
func inARegion(tab browser.Tab, script string) string {
	tab.T.Helper()
	return evaluate(tab,
		`const { update } = await import(document.querySelector("script").src.replace("console.js", "morph.js"));
		const region = Object.assign(document.createElement("div"), { id: "region" });
		document.querySelector("main").prepend(region);
		const show = (html) => update(region,
			new DOMParser().parseFromString('<div id="region">' + html + "</div>", "text/html").body.firstChild);
		const find = (selector) => region.querySelector(selector);`+script)
}

// The ways in which a page may say what a field is for. ITEM is an item's name.
var rowShapes = map[string]string{
	"a hidden field": `<li> <b>ITEM</b> <a href="/help">Help</a> <form method="post"><input type="hidden" name="id" ` +
		`value="ITEM">` +
		`<label>Note <input name="note"></label><button name="do" value="save">Save</button></form> </li>`,
	"an action": `<li><b>ITEM</b><div><form method="post" action="/ITEM"><textarea ` +
		`name="note"></textarea></form></div></li>`,
	"a button": `<li><form method="post"><b>ITEM</b><input name="note"><button name="save" ` +
		`value="ITEM">Save</button></form></li> `,
	"an id": `<li id="ITEM"><b>ITEM</b><form method="post"><input name="note"></form></li>`,
	"a shared form": `<li><b>ITEM</b><input type="hidden" name="id" value="ITEM"><label><input ` +
		`name="note"></label></li>`,
	"a field's name": `<li><b>ITEM</b><label><input name="note-ITEM"></label></li>`,
}

// shuffling types into rows and updates the list at random. It returns what went wrong first.
const shuffling = `
	let seed = 7;
	const random = (n) => (seed = (seed * 48271) % 2147483647) % n;
	const list = (items) => (random(2) ? "<p>News</p>" : "") +
		"<ul>" + items.map((item) => shape.replaceAll("ITEM", item)).join("") + "</ul>";
	const fields = () => [...region.querySelectorAll("[name^=note]")];
	const itemOf = (field) => field.closest("li").querySelector("b").textContent;
	let typedAtAll = 0;
	for (let step = 0; step < 300; step++) {
		if (random(4) === 0) for (const field of fields()) field.value = "";
		const field = fields()[random(6)];
		if (field) {
			field.focus();
			if (random(2)) field.value = "for " + itemOf(field);
		}
		const focused = field && itemOf(field), typed = fields().filter((field) => field.value);
		typedAtAll += typed.length;
		const items = [..."abcde"].filter(() => random(3))
			.map((item) => [random(9), item]).sort().map(([, item]) => item);
		show(list(items));
		const fault = typed.some((field) => !field.isConnected) ? "text was lost"
			: typed.some((field) => field.value !== "for " + itemOf(field)) ? "text has moved"
			: field?.value && document.activeElement !== field ? "the focus was lost"
			: field?.isConnected && field.form && itemOf(field) !== focused ? "the focus has moved"
			: items.some((item) => !fields().map(itemOf).includes(item)) ? "an item is missing"
			: !typed.length && fields().map(itemOf).join() !== items.join() ? "the list differs" : "";
		if (fault) return fault + " at step " + step + ": " + region.innerHTML;
	}
	region.remove();
	return typedAtAll > 100;`

func TestInABrowserNoUpdateOfAnyListMovesOrLosesWhatWasEntered(t *testing.T) {
	t.Parallel()
	tab := browser.NewOwnersTab(testbed.NewDaemon(t))
	tab.Menu("Tools")
	for name, shape := range rowShapes {
		check.Equal(t, name, inARegion(tab, "const shape = "+must.Encode(shape)+";"+shuffling), "true")
	}

	check.Equal(t, "a chosen option that goes, and comes back", inARegion(tab, `
		const offer = (...names) =>
			show("<form><select name=node>" + names.map((name) => "<option>" + name).join("") + "</select></form>");
		const chosen = () => find("select").value + ": " + find("select").selectedOptions[0].text, seen = [];
		offer("a", "b");
		for (const names of [["c", "a"], ["b"], ["c"], ["b", "a"]]) {
			offer(...names);
			seen.push(chosen());
		}
		return seen`), `["a: a","a: a (gone)","a: a (gone)","a: a"]`)

	check.Equal(t, "a form with an id, whose target or defaults change", inARegion(tab, `
		const offer = (revision, key) => show('<form id="f"><input type="hidden" name="seen" value="' + revision +
			'"><input name="key" value="' + key + '"><input name="text"></form>');
		const sent = () => [...new FormData(find("form")).values()].join(), seen = [];
		offer(1, "A");
		find("[name=text]").value = "typed";
		for (const next of [[1, "B"], [2, "B"]]) {
			offer(...next);
			seen.push(sent());
		}
		find("[name=text]").value = "";
		offer(2, "B");
		return [...seen, sent()]`), `["1,A,typed","1,A,typed","2,B,"]`)
}

func TestInABrowserAConfirmationCoversOnlyWhatItAskedAbout(t *testing.T) {
	t.Parallel()
	tab := browser.NewOwnersTab(testbed.NewDaemon(t))
	tab.Menu("Tools")
	const row = `<form id="first" method="post"><input type="hidden" name="id" value="ITEM">` +
		`<button data-confirm="Remove ITEM?">Remove</button></form>`
	inARegion(tab, `window.show = show; show(`+must.Encode(strings.ReplaceAll(row, "ITEM", "a"))+`); return true`)
	tab.Click("Remove")
	tab.Await("Remove a?")
	evaluate(tab, `show(`+must.Encode(strings.ReplaceAll(row, "ITEM", "b"))+`); return true`)
	browser.Run(tab, chromedp.Click(browser.Control("//dialog", "Remove")))
	tab.Await("That has changed meanwhile, so nothing was done")
}

func TestInABrowserAWarningAboutSettingsIsConfirmedInTheirForm(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.Sh("nexusd agent create ada && for n in 1 2 3; do nexusd chat send ada $n; done")
	tab := browser.NewOwnersTab(d)
	tab.Open(d.URL + "/console/plugins/live")
	tab.Set(`[name="field.keep_messages"]`, "1")
	tab.Press("Save settings")
	tab.Shows("These settings delete 2 of the 3 stored messages")
	tab.Tick("Save despite the warning")
	tab.Press("Save settings")
	tab.Await("The settings are saved")
}
