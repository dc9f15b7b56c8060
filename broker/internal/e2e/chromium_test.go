//go:build browser

package e2e

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"

	"github.com/chromedp/cdproto/log"
	"github.com/chromedp/cdproto/runtime"
	"github.com/chromedp/chromedp"
)

var screenshots = flag.String("screenshots", "",
	"`folder` that gets a picture of each page that the browser tests check")

// npmDir has the JavaScript tools, and the tests' own scripts.
var npmDir = sync.OnceValue(func() string {
	dir := filepath.Join(binDir, "npm")
	must(os.CopyFS(dir, os.DirFS("testdata")))
	if output, err := exec.Command(filepath.Join(moduleRoot, "scripts/internal/npm/install"), dir).CombinedOutput(); err != nil {
		panic(fmt.Sprintf("%v: %s", err, output))
	}
	return dir
})

// Widths of the window.
const phone, desktop = 390, 1280

// tab is a new profile of Chromium, as wide as a phone, that can reach loopback only.
type tab struct {
	t   *testing.T
	ctx context.Context
}

func newTab(t *testing.T) tab {
	ctx, stopBrowser := chromedp.NewExecAllocator(context.Background(), append(chromedp.DefaultExecAllocatorOptions[:],
		chromedp.ExecPath(value(exec.LookPath(cmp.Or(os.Getenv("CHROMIUM"), "chromium")))),
		chromedp.WSURLReadTimeout(timeout),
		chromedp.IgnoreCertErrors, chromedp.DisableGPU, chromedp.Flag("no-sandbox", os.Geteuid() == 0),
		chromedp.Flag("disable-component-update", true), chromedp.Flag("disable-quic",
			true), chromedp.Flag("no-proxy-server", true),
		chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"),
	)...)
	complaints := &transcript{}
	ctx, closeTab := chromedp.NewContext(ctx, chromedp.WithListener(func(event any) {
		// A refused form is a failed load to the browser.
		if added, ok := event.(*log.EventEntryAdded); ok && added.Entry.Level == log.EntryLevelError && added.Entry.Source != log.EntrySourceNetwork {
			fmt.Fprintln(complaints, added.Entry.Text)
		}
		if thrown, ok := event.(*runtime.EventExceptionThrown); ok {
			fmt.Fprintln(complaints, encode(thrown.ExceptionDetails))
		}
	}))
	t.Cleanup(func() {
		closeTab()
		stopBrowser()
		equal(t, "the browser's complaints", complaints.String(), "")
	})
	must(chromedp.Do(ctx, chromedp.EmulateViewport(phone, 800)))
	return tab{t, ctx}
}

func inTab[T any](b tab, action chromedp.Action[T]) T {
	b.t.Helper()
	ctx, cancel := context.WithTimeout(b.ctx, timeout)
	defer cancel()
	result, err := chromedp.Run(ctx, action)
	if err != nil {
		b.t.Fatalf("in the browser: %v", err)
	}
	return result
}

func (b tab) open(url string) { inTab(b, chromedp.Navigate(url)) }

// fill types into fields: selectors and texts in turn.
func (b tab) fill(fields ...string) {
	b.t.Helper()
	for i := 0; i < len(fields); i += 2 {
		inTab(b, chromedp.SendKeys(chromedp.CSS(fields[i]), fields[i+1]))
	}
}

func (b tab) tick(label string) {
	b.t.Helper()
	inTab(b, chromedp.Click(fmt.Sprintf(`//label[starts-with(normalize-space(), %q)]`, label)))
}

// set replaces what fields hold: selectors and values in turn.
func (b tab) set(fields ...string) {
	b.t.Helper()
	for i := 0; i < len(fields); i += 2 {
		inTab(b,
			chromedp.Evaluate[string](fmt.Sprintf(`document.querySelector(%s).value = %s`, encode(fields[i]),
				encode(fields[i+1]))))
	}
}

func control(within, label string) string {
	return fmt.Sprintf(
		`(%s//*[self::button or self::a or self::summary][normalize-space(text())=%q or normalize-space()=%[2]q])[1]`,
		within, label)
}

// click is for a control that leads to no other page.
func (b tab) click(label string) {
	b.t.Helper()
	inTab(b, chromedp.Click(control("//main", label)))
}

func (b tab) navigate(control string) {
	b.t.Helper()
	inTab(b, chromedp.Func(func(ctx context.Context, _ *chromedp.Target) error {
		_, err := chromedp.RunResponse(ctx, chromedp.Click(control))
		return err
	}))
}

// press waits for the page that a button or link leads to.
func (b tab) press(label string) {
	b.t.Helper()
	b.navigate(control("//main", label))
}

// doubleClick is press, with a second click in the moment after the form has left, which must send nothing.
func (b tab) doubleClick(label string) {
	b.t.Helper()
	inTab(b, chromedp.Evaluate[bool](`addEventListener("submit", ({ submitter, target }) => {
		const again = new SubmitEvent("submit", { submitter, bubbles: true, cancelable: true });
		sessionStorage.sentTwice = target.dispatchEvent(again);
	}, { once: true }); true`))
	b.press(label)
	equal(b.t, "sent twice", inTab(b, chromedp.Evaluate[string](`sessionStorage.sentTwice`)), "false")
}

// confirm is press for a button that asks a question with these words first.
func (b tab) confirm(label string, words ...string) {
	b.t.Helper()
	b.click(label)
	contains(b.t, b.text("#question"), words...)
	b.navigate(control("//dialog", label))
}

// menu is press for an entry of the menu.
func (b tab) menu(label string) {
	b.t.Helper()
	inTab(b, chromedp.Click(control("//header", "Menu")))
	b.navigate(control("//header", label))
}

func (b tab) text(selector chromedp.CSS) string {
	b.t.Helper()
	return inTab(b, chromedp.Text(selector))
}
