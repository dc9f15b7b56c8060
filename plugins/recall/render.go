package recall

import (
	"context"
	"html/template"
	"maps"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/plugins/recall/internal/markdown"
	"github.com/nexusd/nexusd/sdk/page"
)

// linkBytes bounds the URLs of one text, since a short link can name a long path.
const linkBytes = 4 << 20

// rendered is a document as it is read.
type rendered struct {
	Title, Status string
	// Anchor is the id of the heading that the Title stands in for.
	Anchor string
	Facts  markdown.Fields
	// Linked has the Facts that hold a wiki link.
	Linked map[string]template.HTML
	Body   template.HTML
	// Plain stands in for the Body of a text file.
	Plain string
}

// render leaves out a top heading that is the title. alone says that the page shows no other document.
func render(p catalog.Parsed, links *catalog.Links, alone bool) rendered {
	shown := rendered{Title: p.Title(), Status: p.Status(), Facts: maps.Clone(p.Fields)}
	maps.DeleteFunc(shown.Facts, func(key, value string) bool {
		return value == "" || key == "title" && value == shown.Title
	})
	body := p.Body()
	if library.IsPlainText(p.Path) {
		shown.Plain = body
		return shown
	}
	// One with a link stays, since the title has only its words.
	if top := markdown.TopHeading(body); top.Start == 0 && top.Plain() == shown.Title &&
		!strings.Contains(top.Text, "]") {
		body, shown.Anchor = body[top.End:], page.Anchor(shown.Title)
	}
	renderer := rendererFor(p.Path, links)
	shown.Linked = map[string]template.HTML{}
	for _, key := range slices.Sorted(maps.Keys(shown.Facts)) {
		if strings.Contains(shown.Facts[key], "[[") {
			shown.Linked[key] = renderer.Render(shown.Facts[key])
		}
	}
	renderer.Anchors = alone
	shown.Body = renderer.Render(body)
	return shown
}

func rendererFor(from string, links *catalog.Links) page.Markdown {
	budget := linkBytes
	spend := func(url string) string {
		if budget -= len(url); budget < 0 {
			return ""
		}
		return url
	}
	urlOf := func(wiki bool) func(string) string {
		return func(target string) string {
			to, _ := links.Follow(from, markdown.Link{Target: target, Wiki: wiki})
			if _, err := library.CleanPath(to); err != nil {
				return ""
			}
			return spend(pageOf(to))
		}
	}
	return page.Markdown{
		Obsidian: true, KeepLines: true, Resolve: urlOf(false), Wiki: urlOf(true),
		Image: func(target string, wiki bool) string {
			if to, _ := links.Follow(from, markdown.Link{Target: target, Wiki: wiki}); isImage(to) {
				return spend(fileOf(to))
			}
			return ""
		},
		Tag: func(name string) string { return page.Link(libraryPage+"/search", "q", "#"+name) },
	}
}

func (r *recall) render(ctx context.Context, path, text string) (*rendered, error) {
	links, err := r.catalog.Links(ctx)
	if err != nil {
		return nil, err
	}
	return new(render(catalog.Parse(path, text), links, true)), nil
}
