package recall

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/plugins/recall/internal/markdown"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/page"
	"github.com/nexusd/nexusd/sdk/textutil"
)

const (
	// A card's content should have this many characters.
	minCard = 20
	maxCard = 500
	maxSlug = 100
	// A similar card has at least one in similarityDivisor of the new one's words.
	similarCards      = 8
	similarityDivisor = 5
	// The page shows so many cards, and so much of each.
	cardsPerPage = 12
	cardBytes    = 4 << 10
)

type card struct {
	Title      string   `json:"title"`
	Content    string   `json:"content"`
	Type       string   `json:"type"`
	Scope      string   `json:"scope"`
	Project    string   `json:"project"`
	Status     string   `json:"status"`
	Confidence string   `json:"confidence"`
	Source     string   `json:"source"`
	Path       string   `json:"path"`
	Tags       []string `json:"tags,omitempty"`
	Evidence   string   `json:"evidence,omitempty"`
	Boundary   string   `json:"boundary,omitempty"`
}

func (in writeInput) card() (c card, err error) {
	c = card{
		Title: markdown.OneLine(in.Title, maxCard), Content: strings.TrimSpace(firstText(in.Content, in.Summary)),
		Type:    cmp.Or(in.CardType, strings.ToLower(strings.TrimSpace(in.Type)), "runbook"),
		Scope:   cmp.Or(in.Scope, "project"),
		Project: cmp.Or(slug(in.Project), catalog.NoProject), Status: cmp.Or(in.Status, "inbox"),
		Confidence: cmp.Or(in.Confidence, "medium"),
		Source:     cmp.Or(in.Source, catalog.CardSource), Tags: in.tags(), Evidence: strings.TrimSpace(in.Evidence),
		Boundary: strings.TrimSpace(firstText(in.Boundary)),
	}
	types := catalog.Choices["card_type"]
	switch {
	case !in.creates():
		return c, sdk.Invalidf("A card takes only plan and create. For %s, use target markdown with the card's path.",
			in.Action)
	case c.Title == "" || c.Content == "":
		return c, sdk.Invalidf("A card needs a title, and content or a summary.")
	case !slices.Contains(types, c.Type):
		return c, sdk.Invalidf("A card's type is one of %s.", strings.Join(types, ", "))
	case !slices.Contains([]string{"global", "project", "device"}, c.Scope):
		return c, sdk.Invalidf("A card's scope is global, project or device.")
	}
	name := cmp.Or(slug(c.Title), uniqueName())
	c.Path, err = library.DocumentPath(cmp.Or(strings.TrimSpace(in.Path),
		strings.Join([]string{library.Cards, c.Project, c.Status, c.Type, name + ".md"}, "/")))
	if err == nil && !catalog.IsCard(c.Path) {
		err = sdk.Invalidf("A card's path is under %s/. Leave it out to have one chosen.", library.Cards)
	}
	return c, err
}

// slug keeps the letters and digits of any script.
func slug(text string) string {
	kept := strings.Map(func(r rune) rune {
		if unicode.IsLetter(r) || unicode.IsDigit(r) || unicode.IsMark(r) || r == '-' || r == '_' {
			return unicode.ToLower(r)
		}
		return -1
	}, strings.Join(strings.Fields(text), "-"))
	return strings.Trim(textutil.Truncate(kept, maxSlug), "-_")
}

func (c card) text() string {
	now := timestamp(time.Now())
	text := markdown.NewBlock(
		"type", catalog.CardType, "card_type", c.Type, "scope", c.Scope, "project", c.Project, "status", c.Status,
		"confidence", c.Confidence, "source", c.Source, "tags", strings.Join(c.Tags, ","), "evidence", c.Evidence,
		"created_at", now, "updated_at", now,
	) + "\n# " + c.Title + "\n\n" + c.Content + "\n"
	if c.Boundary != "" {
		text += "\n## Where it applies\n\n" + c.Boundary + "\n"
	}
	return text
}

func (c card) warnings() (warnings []string) {
	switch length := utf8.RuneCountInString(c.Content); {
	case length > maxCard:
		warnings = append(warnings,
			fmt.Sprintf("The content is over %d characters: keep a card to one lesson, or write a document.", maxCard))
	case length < minCard:
		warnings = append(warnings,
			fmt.Sprintf("The content is under %d characters, which is too little to reuse.", minCard))
	}
	if catalog.IsCurrent(c.Status) && c.Evidence == "" {
		warnings = append(warnings, "The status is "+c.Status+", but the card has no evidence.")
	}
	return warnings
}

func (r *recall) writeCard(ctx context.Context, in writeInput) (result, error) {
	c, err := in.card()
	if err != nil {
		return nil, err
	}
	out := result{"card": c}
	warnings := c.warnings()
	if len(warnings) > 0 {
		out["warnings"] = warnings
	}
	o, err := r.change(ctx, in, c.Path, in.writes(), func(current library.Document) (string, error) {
		if in.writes() && current.Exists() && !in.Overwrite {
			return "", library.ExistsError(c.Path, "Give another title, or overwrite: true.")
		}
		if in.writes() && len(warnings) > 0 && !in.AllowWarnings {
			return "", cmp.Or(library.Check(c.Path, []byte(c.text())),
				sdk.Errorf("CARD_HAS_WARNINGS", "The card was not written. %s Mend that, or pass allow_warnings: true.",
					strings.Join(warnings, " ")))
		}
		return c.text(), nil
	})
	if err != nil {
		return nil, err
	}
	if in.writes() {
		out["recall"] = show(o.after)
		out["index_policy"] = "Search finds the card now. " +
			"It joins agentdock_context's index while its status is active or verified."
		return out, nil
	}
	return out, r.planCard(ctx, c, out)
}

// planCard adds to a preview what the model should do next.
func (r *recall) planCard(ctx context.Context, c card, out result) error {
	query := markdown.OneLine(c.Title+" "+c.Content, 2*maxCard)
	within := scope{folder: library.Cards}
	found, err := r.catalog.Search(ctx, query, similarCards, within.factor)
	if err != nil {
		return err
	}
	similar, err := describeHits(ctx, currentFirst(fuse(found, nil, false)), found.Matcher, query)
	similar = slices.DeleteFunc(similar, func(h hit) bool {
		return similarityDivisor*len(h.MatchedTerms) < catalog.CountWords(query)
	})
	action, reason := "create_card", "No card is like it, and it has no warnings."
	if len(similar) > 0 {
		out["similar_results"] = similar
		action = "review_similar_then_merge_or_supersede"
		reason = "Other cards share its words. If one says the same, edit that one instead."
	}
	if out["warnings"] != nil {
		action, reason = "review_before_write", "The card has warnings."
	}
	out["dry_run"], out["similar_count"] = true, len(similar)
	out["capture_plan"] = result{
		"recommended_action": action, "reason": reason, "auto_write": false, "needs_review": true,
		"target_path": c.Path, "write_status": c.Status,
	}
	return err
}

const reviewAction = "review"

// review sets a card's status, and its evidence if there is any. The card keeps its path, since the status in front
// matter overrides the folder's.
func (r *recall) review(ctx context.Context, in writeInput) error {
	path, err := library.DocumentPath(in.Path)
	if err != nil {
		return err
	}
	if !catalog.IsCard(path) || !slices.Contains(catalog.Choices["status"], in.Status) {
		return sdk.Invalidf("A review needs a card, and one of the statuses %s.",
			strings.Join(catalog.Choices["status"], ", "))
	}
	_, err = r.change(ctx, in, path, true, func(current library.Document) (string, error) {
		d := catalog.Parse(path, current.Text()).With("status", in.Status)
		if in.Status == "verified" {
			d = d.With("verified_at", timestamp(time.Now()))
		}
		if !isBlank(in.Evidence) {
			d = d.With("evidence", strings.TrimSpace(in.Evidence))
		}
		if catalog.Parse(path, d.Text()).Choice("status") != in.Status {
			return "", sdk.Invalidf(
				"The card's front matter has its status twice, or is too long to read. Edit it first.")
		}
		return d.Text(), current.Missing()
	})
	return err
}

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

	links, err := r.catalog.Links(req.Context())
	if err != nil {
		return err
	}
	for d, err := range library.GetMany(req.Context(), catalog.Paths(entries[view.Pager.Start:view.Pager.End], false)) {
		if err != nil {
			return err
		}
		p := catalog.Parse(d.Path, d.Text())
		cut := len(p.Rest) > cardBytes
		p.Rest = textutil.Truncate(p.Rest, cardBytes)
		view.Cards = append(view.Cards, cardView{render(p, links, false), d, cut})
	}
	return templates().For(req).ShowProblem(w, "cards.html", view, problem)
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
