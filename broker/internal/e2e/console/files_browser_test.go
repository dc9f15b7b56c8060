//go:build browser

package console

import (
	"context"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	cdpbrowser "github.com/chromedp/cdproto/browser"
	"github.com/chromedp/chromedp"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/browser"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestInABrowserTheOwnerDownloadsAndUploadsFiles(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.Sh("mkdir -p documents/Reports inbox downloads && echo may > 'documents/Reports/May 2027.txt' && " +
		"echo notes > documents/notes.md && ln -s Reports documents/latest && : > empty")
	video := string(testbed.RandomBytes(3 << 20))
	d.WriteFile("video.mp4", video)
	at := func(path string) string { return filepath.Join(d.Home(), path) }
	awaitFile := func(path, want string) {
		check.Eventually(t, path, func() bool {
			got, err := os.ReadFile(at(path))
			return err == nil && string(got) == want
		})
	}
	d.Pair("nas")
	node := d.Start("agentlink run --share documents --share-write inbox")
	d.AwaitOnline()
	tab := browser.NewOwnersTab(d)
	browser.Run(tab, chromedp.Func(func(ctx context.Context, _ *chromedp.Target) error {
		_, err := chromedp.Call(ctx, cdpbrowser.SetDownloadBehavior, cdpbrowser.SetDownloadBehaviorParams{
			Behavior: cdpbrowser.SetDownloadBehaviorBehaviorAllow, DownloadPath: at("downloads"),
		})
		return err
	}))

	tab.Menu("Files")
	tab.Press("nas")
	tab.Shows("notes.md", "Reports/", "Writable")
	tab.Press("Reports/")
	tab.Await("May 2027.txt")
	tab.Click("Download")
	awaitFile("downloads/May 2027.txt", "may\n")

	tab.Navigate(`//nav[@id="shares"]/a[2]`)
	tab.Await("nothing to show")
	choose := func(paths ...string) { browser.Run(tab, chromedp.SetUploadFiles(chromedp.CSS("[type=file]"), paths)) }
	must.Do(node.Signal(syscall.SIGSTOP))
	choose(at("video.mp4"), at("empty"))
	tab.Shows("video.mp4", "Waiting")
	tab.AwaitValue(`document.querySelectorAll("#uploads progress").length`, 2)
	must.Do(node.Signal(syscall.SIGCONT))
	tab.Shows("Uploaded", "3.0 MiB", "0 B")
	awaitFile("inbox/video.mp4", video)

	drop := func() {
		browser.Run(tab, chromedp.Evaluate[bool](`{
			const dataTransfer = new DataTransfer();
			dataTransfer.items.add(new File(["dropped"], "video.mp4"));
			document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
		}`))
	}
	drop()
	tab.Shows("exists already")
	awaitFile("inbox/video.mp4", video)
	tab.Tick("Replace files that exist")
	drop()
	tab.Await("7 B")
	awaitFile("inbox/video.mp4", "dropped")
}
