//go:build browser

package browser

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/cdproto/runtime"
	"github.com/chromedp/chromedp"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

var axe = sync.OnceValue(func() string {
	return string(must.Get(os.ReadFile(filepath.Join(NPMDir(), "node_modules/axe-core/axe.min.js"))))
})

// axeScript lists axe-core's serious ones. It is not to fetch the stylesheet, which the page's policy would report.
const axeScript = `axe.run({preload: false, resultTypes: ["violations"], %s})
	.then(r => r.violations.filter(v => ["serious", "critical"].includes(v.impact))
	.map(v => v.id + ": " + v.nodes[0].html + " " + v.nodes[0].failureSummary).join("\n"))`

// Await waits for a page with these words.
func (tab Tab) Await(words ...string) {
	tab.T.Helper()
	var text string
	defer func() {
		if tab.T.Failed() {
			tab.T.Log("the page: ", text)
		}
	}()
	for _, wanted := range words {
		check.Eventually(tab.T, wanted, func() bool {
			// it may be between two pages
			text, _ = chromedp.Run(tab.Ctx, chromedp.Evaluate[string](`document.body.innerText`))
			return strings.Contains(text, wanted)
		})
	}
}

// Shows waits for a page with these words, which must fit its window and pass axe-core in both themes.
func (tab Tab) Shows(words ...string) {
	tab.T.Helper()
	tab.Await(words...)
	tab.checkFit(words[0])
	Run(tab, chromedp.Evaluate[bool](axe()+";true"))
	for _, theme := range [][2]string{{"dark", `runOnly: ["color-contrast"]`}, {"light", ""}} {
		tab.setTheme(theme[0])
		found := must.Get(chromedp.Call(tab.Ctx, runtime.Evaluate, runtime.EvaluateParams{
			Expression: fmt.Sprintf(axeScript, theme[1]), AwaitPromise: new(true), ReturnByValue: new(true),
		}))
		check.Equal(tab.T, "axe-core in "+theme[0], string(found.Result.Value), `""`)
		tab.screenshot(words[0] + " " + theme[0])
	}
}

// Fits is a quick Shows without axe-core. name is for the screenshots.
func (tab Tab) Fits(name string) {
	tab.T.Helper()
	tab.checkFit(name)
	for _, theme := range []string{"dark", "light"} {
		tab.setTheme(theme)
		tab.screenshot(name + " " + theme)
	}
}

func (tab Tab) checkFit(name string) {
	tab.T.Helper()
	check.Equal(tab.T, "the page fits: "+name, Run(tab,
		chromedp.Evaluate[bool](`document.documentElement.scrollWidth <= document.documentElement.clientWidth`)), true)
}

func (tab Tab) setTheme(theme string) {
	must.Get(chromedp.Call(tab.Ctx, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{
		Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: theme}},
	}))
}

func (tab Tab) screenshot(name string) {
	if *screenshots == "" {
		return
	}
	for _, width := range []int64{desktop, phone} {
		Run(tab, chromedp.EmulateViewport(width, 800))
		file := fmt.Sprintf("%s-%d.png", regexp.MustCompile(`\W+`).ReplaceAllString(name, "-"), width)
		must.Do(os.WriteFile(filepath.Join(*screenshots, file), Run(tab, chromedp.FullScreenshot(100)), 0o600))
	}
}

// AwaitValue waits until a script's expression has this value.
func (tab Tab) AwaitValue(expression string, want any) {
	tab.T.Helper()
	var got string
	defer func() {
		if tab.T.Failed() {
			tab.T.Log(expression, ": ", got)
		}
	}()
	check.Eventually(tab.T, must.Encode(want), func() bool {
		got = must.Encode(Run(tab, chromedp.Evaluate[any](expression)))
		return got == must.Encode(must.Decode[any](must.Encode(want)))
	})
}

// NewOwnersTab follows the set-up link of a new broker.
func NewOwnersTab(d *testbed.Daemon) Tab {
	tab := NewTab(d.T)
	tab.Open(d.Process.Find(d.T, `"setup_url":"([^"]+)"`))
	tab.Fill("[name=new_password]", testbed.OwnerPassword, "[name=repeated]", testbed.OwnerPassword)
	tab.Press("Save and sign in")
	return tab
}
