//go:build browser

package e2e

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
)

var axe = sync.OnceValue(func() string {
	return string(value(os.ReadFile(filepath.Join(npmDir(), "node_modules/axe-core/axe.min.js"))))
})

// findings lists axe-core's serious ones. It is not to fetch the stylesheet, which the page's policy would report.
const findings = `axe.run({preload: false, resultTypes: ["violations"], %s}).then(r => r.violations.filter(v => ["serious", "critical"].includes(v.impact))
	.map(v => v.id + ": " + v.nodes[0].html + " " + v.nodes[0].failureSummary).join("\n"))`

// await waits for a page with these words.
func (b tab) await(words ...string) {
	b.t.Helper()
	var text string
	defer func() {
		if b.t.Failed() {
			b.t.Log("the page: ", text)
		}
	}()
	for _, wanted := range words {
		eventually(b.t, wanted, func() bool {
			// it may be between two pages
			text, _ = chromedp.Run(b.ctx, chromedp.Evaluate[string](`document.body.innerText`))
			return strings.Contains(text, wanted)
		})
	}
}

// shows waits for a page with these words, which must fit its window and pass axe-core in both themes.
func (b tab) shows(words ...string) {
	b.t.Helper()
	b.await(words...)
	equal(b.t, "the page fits", inTab(b,
		chromedp.Evaluate[bool](`document.documentElement.scrollWidth <= document.documentElement.clientWidth`)), true)
	inTab(b, chromedp.Evaluate[bool](axe()+";true"))
	for _, theme := range [][2]string{{"dark", `runOnly: ["color-contrast"]`}, {"light", ""}} {
		value(chromedp.Call(b.ctx, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{
			Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: theme[0]}},
		}))
		found := value(chromedp.Call(b.ctx, runtime.Evaluate, runtime.EvaluateParams{
			Expression: fmt.Sprintf(findings, theme[1]), AwaitPromise: new(true), ReturnByValue: new(true),
		}))
		equal(b.t, "axe-core in "+theme[0], string(found.Result.Value), `""`)
		b.photograph(words[0] + " " + theme[0])
	}
}

func (b tab) photograph(name string) {
	if *screenshots == "" {
		return
	}
	for _, width := range []int64{desktop, phone} {
		inTab(b, chromedp.EmulateViewport(width, 800))
		file := fmt.Sprintf("%s-%d.png", regexp.MustCompile(`\W+`).ReplaceAllString(name, "-"), width)
		must(os.WriteFile(filepath.Join(*screenshots, file), inTab(b, chromedp.FullScreenshot(100)), 0o600))
	}
}
