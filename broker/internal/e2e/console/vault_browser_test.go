//go:build browser

package console

import (
	"archive/zip"
	"bytes"
	"context"
	"image"
	"image/color"
	"image/draw"
	"image/png"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	cdpbrowser "github.com/chromedp/cdproto/browser"
	"github.com/chromedp/chromedp"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/browser"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

const gardenNote = `---
aliases: [Allotment]
tags:
  - garden/plans
up: "[[Tomatoes]]"
---
Three beds by the fence,
and one in the shade. #garden/2027 See [[Tomatoes#When to sow|sowing]].

## This week

- [x] Order ==seed potatoes==
- [ ] Ask the neighbour whether the old water butt is still free, and when we could fetch it
	- [ ] Borrow the trailer

> [!warning] Late frost
> Cover the beds until May.[^1]

> [!tip]- Slugs
> Go out after dark.

> [!note]
> <script>alert(1)</script> stays text.

| Bed | Crop |
|---|---|
| 1 | [[Tomatoes\|Plum tomatoes]]<br>Basil |

![[beds.png|240]]

[^1]: Last year it came on the 12th.
`

func picture() string {
	canvas := image.NewRGBA(image.Rect(0, 0, 480, 160))
	draw.Draw(canvas, canvas.Bounds(), image.NewUniform(color.RGBA{90, 150, 90, 255}), image.Point{}, draw.Src)
	var encoded bytes.Buffer
	must.Do(png.Encode(&encoded, canvas))
	return encoded.String()
}

func TestInABrowserAVaultComesInAndGoesOut(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	dir, downloads := filepath.Join(t.TempDir(), "Home vault"), t.TempDir()
	kept := map[string]string{
		"Garden.md": gardenNote, "files/beds.png": picture(),
		"files/catalogue.pdf": strings.Repeat("\x00\xff", 2<<20), // more than one piece
		"Plants/Tomatoes.md": "# Tomatoes\n\n" + strings.Repeat("They like sun.\n\n",
			30) + "## When to sow\n\nIn March.",
	}
	for _, files := range []map[string]string{kept, {".obsidian/app.json": "{}", "Scan.md": "caf\xe9"}} {
		for name, content := range files {
			must.Do(os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o700))
			must.Do(os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600))
		}
	}
	tab := browser.NewOwnersTab(d)
	browser.Run(tab, chromedp.Func(func(ctx context.Context, _ *chromedp.Target) error {
		_, err := chromedp.Call(ctx, cdpbrowser.SetDownloadBehavior, cdpbrowser.SetDownloadBehaviorParams{
			Behavior: cdpbrowser.SetDownloadBehaviorBehaviorAllow, DownloadPath: downloads,
		})
		return err
	}))
	tab.Menu("Recall")
	tab.Press("Import a folder or a zip")
	browser.Run(tab, chromedp.SetUploadFiles(chromedp.CSS("[name=folder]"), []string{dir}))
	tab.AwaitValue(`document.querySelector("[name=folder]").files.length`, 6)
	tab.Fill("[name=into]", ".hidden")
	tab.Click("Import")
	tab.Shows("starts with a dot")
	tab.AwaitValue(`document.activeElement.name`, "into")
	tab.Set("[name=into]", "")
	tab.Click("Import")
	tab.Shows("Imported Home vault", "4 new", "2 left out", "Obsidian's settings", "not UTF-8")

	tab.Press("Open the folder")
	tab.Shows("2 documents, 2 attachments")
	tab.Press("Garden")
	tab.Shows("Late frost", "<script>alert(1)</script> stays text", "Three beds by the fence,\nand one")
	browser.Run(tab, chromedp.ScrollIntoView(chromedp.CSS(".prose img")))
	tab.AwaitValue(`document.querySelector(".prose img").naturalWidth`, 480)
	tab.Press("sowing")
	tab.AwaitValue(`document.querySelector(":target").textContent + (scrollY > 0)`, "When to sowtrue")
	tab.Await("Linked from 1 document")
	d.RecallEdit("create", "recall/Home vault/Sauce.md", `"content":"Needs [[tomatoes]]."`).Text(t)
	tab.Shows("Linked from 2 documents")
	d.RecallEdit("delete", "recall/Home vault/Sauce.md", `"dry_run":false`).Text(t)

	tab.Press("Home vault")
	tab.Press("Export")
	tab.Click("Make a zip")
	tab.Shows("Exported Home vault-", "4 files")
	browser.Run(tab, chromedp.Click(chromedp.CSS("#transfer a.button")))
	var zips []string
	check.Eventually(t, "the download", func() bool {
		zips = must.Get(filepath.Glob(filepath.Join(downloads, "*.zip")))
		return len(zips) == 1
	})
	archive := must.Get(zip.OpenReader(zips[0]))
	defer archive.Close()
	for name, content := range kept {
		check.Equal(t, name, string(must.Get(fs.ReadFile(archive, "Home vault/"+name))) == content, true)
	}
	browser.Run(tab, chromedp.SetUploadFiles(chromedp.CSS("[name=zip]"), zips))
	tab.Click("Import")
	tab.Await("0 new, 0 updated, 4 unchanged")

	tab.Open(d.URL + "/recall/library/move?path=recall/Home+vault/files/beds.png")
	tab.Set("[name=name]", "catalogue.pdf")
	tab.Press("Move")
	tab.Shows("already exists")
	tab.AwaitValue(`document.activeElement.name + document.activeElement.value`, "namecatalogue.pdf")
	tab.Set("[name=name]", "plan.png")
	tab.Press("Move")
	tab.Shows("the links in 1 document are updated", "Download", "Linked from 1 document")
}
