//go:build browser

package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/chromedp/cdproto/input"
	"github.com/chromedp/cdproto/runtime"
	"github.com/chromedp/chromedp"
)

// evaluate runs a script that may use await, and returns its result as JSON.
func (b tab) evaluate(script string) string {
	b.t.Helper()
	got := value(chromedp.Call(b.ctx, runtime.Evaluate, runtime.EvaluateParams{
		Expression: "(async () => {" + script + "})()", AwaitPromise: new(true), ReturnByValue: new(true),
	}))
	if got.ExceptionDetails != nil {
		b.t.Fatal(encode(got.ExceptionDetails))
	}
	return string(got.Result.Value)
}

type point struct{ X, Y float64 }

func (b tab) middleOf(selector string) point {
	return decode[point](b.evaluate(fmt.Sprintf(`const box = document.querySelector(%q).getBoundingClientRect();
		return {X: box.x + box.width / 2, Y: box.y + box.height / 2}`, selector)))
}

func (b tab) pointAt(p point) {
	value(chromedp.Call(b.ctx, input.DispatchMouseEvent,
		input.DispatchMouseEventParams{Type: "mouseMoved", X: p.X, Y: p.Y}))
}

func (b tab) clickAt(p point) { inTab(b, chromedp.MouseClickXY(p.X, p.Y)) }

func TestInABrowserDenyNeverLandsOnTheNextApproval(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	b, asker := h.newOwnersTab(), h.as(h.newToken("asker --approve"))
	waiting := func() []struct{ ID string } {
		return decode[[]struct{ ID string }](h.sh("nexusd approval list --json"))
	}
	var calls []<-chan outcome
	for i, name := range []string{"one", "two"} {
		calls = append(calls, asker.callAsync("recall_write",
			`{"target":"markdown","action":"delete","path":"recall/`+name+`.md","confirmed":true}`))
		eventually(t, "the approval", func() bool { return len(waiting()) == i+1 })
	}
	b.menu("Activity")
	b.await("one.md", "two.md")
	deny := b.middleOf("#approvals [value=deny]")
	b.pointAt(deny)

	h.sh("nexusd approval deny " + decode[string](b.evaluate(`return document.querySelector("#approvals li").id`)))
	pageOwner{b}.finds(`document.querySelectorAll("#approvals li").length`, 1)
	equal(t, "the other Deny is in its place", b.middleOf("#approvals [value=deny]"), deny)
	b.clickAt(deny)
	b.shows("The page changed as you pressed")
	equal(t, "still waiting", len(waiting()), 1)

	b.press("Deny")
	for _, call := range calls {
		contains(t, receive(t, call).body, "NOT_APPROVED")
	}
}

func TestInABrowserATypedValueStaysWithItsKey(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	b, made := h.newOwnersTab(), h.invite("create ada")
	h.agentSender(made)("ada", "[[need-key: FIRST]]\n[[need-key: SECOND]]\n[[need-key: THIRD]]")
	card := func(key string) string { return fmt.Sprintf(`form:has([name=name][value=%s])`, key) }
	cards := func(want ...string) {
		t.Helper()
		pageOwner{b}.finds(`[...document.querySelectorAll(".message form")].map(form =>
			form.querySelector("[name=name]").value + "=" + (form.querySelector(".secret")?.value ?? "(lend)"))`, want)
	}
	b.open(h.url + "/live/chat/ada")
	b.fill(card("THIRD")+" .secret", "third-value", card("SECOND")+" .secret", "second-")

	h.sh("echo first-value | nexusd vault set FIRST")
	cards("SECOND=second-", "THIRD=third-value")
	inTab(b, chromedp.KeyEvent("value")) // wherever the focus is
	cards("SECOND=second-value", "THIRD=third-value")

	h.sh("echo from-elsewhere | nexusd vault set THIRD")
	b.shows("This has changed or is gone")
	cards("SECOND=second-value", "THIRD=third-value")
	inTab(b, chromedp.Click(chromedp.CSS(card("SECOND")+" button")))
	b.await("you may now use the vault key SECOND")
	contains(t, h.as(made.Key).get("/api/agents/vault/pull/SECOND").body, "second-value")
}

// inARegion runs a script with a region of its own, and show(html), which updates that as a live update does.
func (b tab) inARegion(script string) string {
	b.t.Helper()
	return b.evaluate(
		`const { update } = await import(document.querySelector("script").src.replace("console.js", "morph.js"));
		const region = Object.assign(document.createElement("div"), { id: "region" });
		document.querySelector("main").prepend(region);
		const show = (html) => update(region, new DOMParser().parseFromString('<div id="region">' + html + "</div>", "text/html").body.firstChild);
		const find = (selector) => region.querySelector(selector);` + script)
}

// The ways in which a page may say what a field is for. ITEM is an item's name.
var rowShapes = map[string]string{
	"a hidden field": `<li> <b>ITEM</b> <a href="/help">Help</a> <form method="post"><input type="hidden" name="id" value="ITEM">` +
		`<label>Note <input name="note"></label><button name="do" value="save">Save</button></form> </li>`,
	"an action":      `<li><b>ITEM</b><div><form method="post" action="/ITEM"><textarea name="note"></textarea></form></div></li>`,
	"a button":       `<li><form method="post"><b>ITEM</b><input name="note"><button name="save" value="ITEM">Save</button></form></li> `,
	"an id":          `<li id="ITEM"><b>ITEM</b><form method="post"><input name="note"></form></li>`,
	"a shared form":  `<li><b>ITEM</b><input type="hidden" name="id" value="ITEM"><label><input name="note"></label></li>`,
	"a field's name": `<li><b>ITEM</b><label><input name="note-ITEM"></label></li>`,
}

// shuffling types into rows and updates the list at random. It returns what went wrong first.
const shuffling = `
	let seed = 7;
	const random = (n) => (seed = (seed * 48271) % 2147483647) % n;
	const list = (items) => (random(2) ? "<p>News</p>" : "") + "<ul>" + items.map((item) => shape.replaceAll("ITEM", item)).join("") + "</ul>";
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
		const items = [..."abcde"].filter(() => random(3)).map((item) => [random(9), item]).sort().map(([, item]) => item);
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
	b := newHub(t).newOwnersTab()
	b.menu("Tools")
	for name, shape := range rowShapes {
		equal(t, name, b.inARegion("const shape = "+encode(shape)+";"+shuffling), "true")
	}

	equal(t, "a chosen option that goes, and comes back", b.inARegion(`
		const offer = (...names) => show("<form><select name=node>" + names.map((name) => "<option>" + name).join("") + "</select></form>");
		const chosen = () => find("select").value + ": " + find("select").selectedOptions[0].text, seen = [];
		offer("a", "b");
		for (const names of [["c", "a"], ["b"], ["c"], ["b", "a"]]) {
			offer(...names);
			seen.push(chosen());
		}
		return seen`), `["a: a","a: a (gone)","a: a (gone)","a: a"]`)

	equal(t, "a form with an id, whose target or defaults change", b.inARegion(`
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
	b := newHub(t).newOwnersTab()
	b.menu("Tools")
	const row = `<form id="first" method="post"><input type="hidden" name="id" value="ITEM">` +
		`<button data-confirm="Remove ITEM?">Remove</button></form>`
	b.inARegion(`window.show = show; show(` + encode(strings.ReplaceAll(row, "ITEM", "a")) + `); return true`)
	b.click("Remove")
	b.await("Remove a?")
	b.evaluate(`show(` + encode(strings.ReplaceAll(row, "ITEM", "b")) + `); return true`)
	inTab(b, chromedp.Click(control("//dialog", "Remove")))
	b.await("That has changed meanwhile, so nothing was done")
}

func TestInABrowserAWarningAboutSettingsIsConfirmedInTheirForm(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	h.sh("nexusd agent create ada && for n in 1 2 3; do nexusd chat send ada $n; done")
	b := h.newOwnersTab()
	b.open(h.url + "/console/plugins/live")
	b.set(`[name="field.keep_messages"]`, "1")
	b.press("Save settings")
	b.shows("These settings delete 2 of the 3 stored messages")
	b.tick("Save despite the warning")
	b.press("Save settings")
	b.await("The settings are saved")
}
