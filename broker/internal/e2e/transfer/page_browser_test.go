//go:build browser

package transfer

import (
	"testing"

	"github.com/chromedp/chromedp"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/browser"
)

func TestAFileIsDroppedInABrowser(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	_, in := newWritableNode(b, b.URL)
	tab := browser.NewTab(t)
	drop := func(content string) {
		browser.Run(tab, chromedp.Evaluate[bool](`{
			const dataTransfer = new DataTransfer();
			dataTransfer.items.add(new File(["`+content+`"], "<i>mine</i>"));
			document.getElementById("drop").dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
		}`))
	}
	link := uploadLink(b.Client, "<b>report", describing("right"))
	tab.Open(link)
	tab.Shows("Drop the file here", "<b>report")
	drop("wrong")
	tab.Shows("They were discarded")
	drop("right")
	tab.Shows("Done: <i>mine</i>")
	in.holds(t, "<b>report", "right")
	tab.Open(link)
	tab.Await("has taken its file")
}
