//go:build browser

// Package browser drives Chromium for the tests with the build tag browser.
package browser

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/chromedp/cdproto/input"
	"github.com/chromedp/cdproto/log"
	"github.com/chromedp/cdproto/page"
	"github.com/chromedp/cdproto/runtime"
	"github.com/chromedp/chromedp"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

var screenshots = flag.String("screenshots", "",
	"`folder` that gets a picture of each page that the browser tests check")

// NPMDir installs the JavaScript tools once, and returns their folder.
var NPMDir = sync.OnceValue(func() string {
	dir := filepath.Join(testbed.BinDir, "npm")
	must.Do(os.Mkdir(dir, 0o700))
	install := filepath.Join(testbed.ModuleRoot(), "scripts/internal/npm/install")
	if output, err := exec.Command(install, dir).CombinedOutput(); err != nil {
		panic(fmt.Sprintf("%v: %s", err, output))
	}
	return dir
})

// Widths of the window.
const (
	phone   = 390
	desktop = 1280
)

// Tab is a new profile of Chromium, as wide as a phone, that can reach loopback only.
type Tab struct {
	T   *testing.T
	Ctx context.Context
}

// NewTab starts Chromium. A script error or a console error fails the test, unless the latter has an expected text.
func NewTab(t *testing.T, expected ...string) Tab {
	options := append(chromedp.DefaultExecAllocatorOptions[:],
		chromedp.ExecPath(must.Get(exec.LookPath(cmp.Or(os.Getenv("CHROMIUM"), "chromium")))),
		chromedp.WSURLReadTimeout(check.Timeout),
		chromedp.IgnoreCertErrors,
		chromedp.DisableGPU,
		chromedp.Flag("no-sandbox", os.Geteuid() == 0),
		chromedp.Flag("disable-component-update", true),
		chromedp.Flag("disable-quic", true),
		chromedp.Flag("no-proxy-server", true),
		chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"),
	)
	ctx, stopBrowser := chromedp.NewExecAllocator(context.Background(), options...)
	complaints := &check.Transcript{}
	var leaving sync.WaitGroup
	var closeTab context.CancelFunc
	ctx, closeTab = chromedp.NewContext(ctx, chromedp.WithListener(func(event any) {
		if _, asks := event.(*page.EventJavascriptDialogOpening); asks { // whether to leave unsaved text
			leaving.Go(func() {
				_, _ = chromedp.Call(ctx, page.HandleJavaScriptDialog, page.HandleJavaScriptDialogParams{Accept: true})
			})
		}
		// A refused form is a failed load to the browser.
		added, ok := event.(*log.EventEntryAdded)
		if ok && added.Entry.Level == log.EntryLevelError && added.Entry.Source != log.EntrySourceNetwork &&
			!slices.ContainsFunc(expected, func(text string) bool { return strings.Contains(added.Entry.Text, text) }) {
			fmt.Fprintln(complaints, added.Entry.Text)
		}
		if thrown, ok := event.(*runtime.EventExceptionThrown); ok {
			fmt.Fprintln(complaints, must.Encode(thrown.ExceptionDetails))
		}
	}))
	t.Cleanup(func() {
		closeTab()
		stopBrowser()
		leaving.Wait()
		check.Equal(t, "the browser's complaints", complaints.String(), "")
	})
	must.Do(chromedp.Do(ctx, chromedp.EmulateViewport(phone, 800)))
	return Tab{t, ctx}
}

// Run runs a chromedp action, which must succeed.
func Run[T any](tab Tab, action chromedp.Action[T]) T {
	tab.T.Helper()
	ctx, cancel := context.WithTimeout(tab.Ctx, check.Timeout)
	defer cancel()
	result, err := chromedp.Run(ctx, action)
	if err != nil {
		tab.T.Fatalf("in the browser: %v", err)
	}
	return result
}

// Open loads a page.
func (tab Tab) Open(url string) { Run(tab, chromedp.Navigate(url)) }

// Fill types into fields: selectors and texts in turn.
func (tab Tab) Fill(fields ...string) {
	tab.T.Helper()
	for i := 0; i < len(fields); i += 2 {
		Run(tab, chromedp.SendKeys(chromedp.CSS(fields[i]), fields[i+1]))
	}
}

// PressEnter sends the key as one event: chromedp's own sends the character apart, where no script can hold it back.
func (tab Tab) PressEnter() {
	must.Get(chromedp.Call(tab.Ctx, input.DispatchKeyEvent,
		input.DispatchKeyEventParams{Type: "keyDown", Key: "Enter", Text: "\r", WindowsVirtualKeyCode: 13}))
}

// Tick clicks the label that starts with this text.
func (tab Tab) Tick(label string) {
	tab.T.Helper()
	Run(tab, chromedp.Click(fmt.Sprintf(`//label[starts-with(normalize-space(), %q)]`, label)))
}

// Set replaces what fields hold: selectors and values in turn.
func (tab Tab) Set(fields ...string) {
	tab.T.Helper()
	for i := 0; i < len(fields); i += 2 {
		Run(tab, chromedp.Evaluate[string](fmt.Sprintf(`document.querySelector(%s).value = %s`, must.Encode(fields[i]),
			must.Encode(fields[i+1]))))
	}
}

// Control returns the XPath of the first button, link or summary with this label inside an XPath.
func Control(within, label string) string {
	return fmt.Sprintf(
		`(%s//*[self::button or self::a or self::summary][normalize-space(text())=%q or normalize-space()=%[2]q])[1]`,
		within, label)
}

// Click clicks a control that leads to no other page.
func (tab Tab) Click(label string) {
	tab.T.Helper()
	Run(tab, chromedp.Click(Control("//main", label)))
}

// Navigate clicks what an XPath selects, and waits for the next page.
func (tab Tab) Navigate(control string) {
	tab.T.Helper()
	Run(tab, chromedp.Func(func(ctx context.Context, _ *chromedp.Target) error {
		_, err := chromedp.RunResponse(ctx, chromedp.Click(control))
		return err
	}))
}

// Press clicks a button or link, and waits for the next page.
func (tab Tab) Press(label string) {
	tab.T.Helper()
	tab.Navigate(Control("//main", label))
}

// Confirm is Press for a button that first asks a question with these words.
func (tab Tab) Confirm(label string, words ...string) {
	tab.T.Helper()
	tab.Click(label)
	check.Contains(tab.T, tab.Text("#question"), words...)
	tab.Navigate(Control("//dialog", label))
}

// Menu is Press for an entry of the menu.
func (tab Tab) Menu(label string) {
	tab.T.Helper()
	Run(tab, chromedp.Click(Control("//header", "Menu")))
	tab.Navigate(Control("//header", label))
}

// Text returns the text of the first element that matches.
func (tab Tab) Text(selector chromedp.CSS) string {
	tab.T.Helper()
	return Run(tab, chromedp.Text(selector))
}
