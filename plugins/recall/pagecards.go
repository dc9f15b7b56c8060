package recall

import (
	"cmp"
	"net/http"
	"slices"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/plugins/recall/internal/links"
	"github.com/nexusd/nexusd/plugins/recall/internal/markdown"
	"github.com/nexusd/nexusd/sdk/page"
	"github.com/nexusd/nexusd/sdk/textutil"
)

const (
	cardsPerPage = 12
	cardBytes    = 4 << 10
)

// cardTab is a tab of the cards page, which lists the cards of some statuses.
type cardTab struct {
	Name, Title string
	Count       int
	has         func(status string) bool
}

var cardTabs = []cardTab{
	{Title: "To review", has: func(s string) bool { return !catalog.IsCurrent(s) && !catalog.IsRetired(s) }},
	{Name: "current", Title: "In use", has: catalog.IsCurrent},
	{Name: "retired", Title: "Retired", has: catalog.IsRetired},
}

type cardView struct {
	rendered
	Latest library.Document
	// Cut is set if the page has only the card's start.
	Cut bool

	start catalog.Parsed
}

// showCards lists the newest first.
func (r *recall) showCards(w http.ResponseWriter, req *http.Request, problem error) error {
	all, err := r.catalog.Entries(req.Context(), "")
	if err != nil {
		return err
	}
	view := struct {
		Tabs  []cardTab
		Tab   string
		Cards []cardView
		Pager page.Pager
		// Refused is the path of the card whose form had this Evidence.
		Refused, Evidence string
	}{Tabs: slices.Clone(cardTabs), Refused: req.PostFormValue("path"), Evidence: req.PostFormValue("evidence")}
	chosen := max(slices.IndexFunc(view.Tabs, func(s cardTab) bool { return s.Name == req.FormValue("show") }), 0)
	var entries []*catalog.Entry
	for _, e := range catalog.Below(all, library.Cards) {
		if !e.Deleted() {
			at := slices.IndexFunc(view.Tabs, func(s cardTab) bool { return s.has(e.Status) })
			view.Tabs[at].Count++
			if at == chosen {
				entries = append(entries, e)
			}
		}
	}
	slices.SortFunc(entries, func(a, b *catalog.Entry) int {
		return cmp.Or(b.Modified.Compare(a.Modified), cmp.Compare(a.Path, b.Path))
	})
	view.Tab = view.Tabs[chosen].Name
	view.Pager = page.Paginate(req, len(entries), cardsPerPage)

	var linked []markdown.Link
	for d, err := range library.GetMany(req.Context(), catalog.Paths(entries[view.Pager.Start:view.Pager.End], false)) {
		if err != nil {
			return err
		}
		p := catalog.Parse(d.Path, d.Text())
		cut := len(p.Rest) > cardBytes
		p.Rest = textutil.Truncate(p.Rest, cardBytes)
		view.Cards = append(view.Cards, cardView{Latest: d, Cut: cut, start: p})
		linked = append(linked, p.Links()...)
	}
	targets := links.For(all, linked)
	for i, c := range view.Cards {
		view.Cards[i].rendered = render(c.start, targets)
	}
	return templates.ShowProblem(w, "cards.html", view, problem)
}

func (r *recall) submitReview(w http.ResponseWriter, req *http.Request) error {
	in := confirmed(req, reviewAction)
	in.Status = req.PostFormValue("status")
	in.Evidence = req.PostFormValue("evidence")
	if err := r.review(req.Context(), in); err != nil {
		return rewordConflict(err)
	}
	notice := "The card is now " + in.Status + "."
	if in.Status == "inbox" {
		notice = "The card waits for a review again."
	}
	return page.Done(w, req.URL.RequestURI(), notice)
}
