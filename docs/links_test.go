// Package docs_test checks that the documentation's links lead somewhere.
package docs_test

import (
	"io/fs"
	"net/url"
	"os"
	"path"
	"regexp"
	"strings"
	"testing"

	"github.com/yuin/goldmark"
	"github.com/yuin/goldmark/ast"
	"github.com/yuin/goldmark/extension"
	"github.com/yuin/goldmark/text"
)

var repository = os.DirFS("..")

// A page holds the link targets and the heading anchors of one Markdown file.
type page struct {
	links   []string
	anchors map[string]bool
}

func TestRelativeLinksResolve(t *testing.T) {
	pages := readPages(t)
	for name, source := range pages {
		for _, link := range source.links {
			target, err := url.Parse(link)
			if err != nil {
				t.Errorf("%s: %v", name, err)
				continue
			}
			if target.IsAbs() {
				continue
			}
			file := name
			if target.Path != "" {
				file = path.Join(path.Dir(name), target.Path)
			}
			if _, err := fs.Stat(repository, file); err != nil {
				t.Errorf("%s links to %s: %v", name, link, err)
			} else if target.Fragment != "" && !pages[file].anchors[target.Fragment] {
				t.Errorf("%s links to %s, but %s has no such heading", name, link, file)
			}
		}
	}
}

func TestIndexListsEveryPage(t *testing.T) {
	pages := readPages(t)
	listed := map[string]bool{"docs/README.md": true}
	for _, link := range pages["docs/README.md"].links {
		listed[path.Join("docs", link)] = true
	}
	for name := range pages {
		if strings.HasPrefix(name, "docs/") && !listed[name] {
			t.Errorf("docs/README.md does not list %s", name)
		}
	}
}

// readPages parses the Markdown files at the top of the repository and under docs, by path.
func readPages(t *testing.T) map[string]page {
	t.Helper()
	pages := map[string]page{}
	for _, pattern := range []string{"*.md", "docs/*.md", "docs/*/*.md"} {
		names, err := fs.Glob(repository, pattern)
		if err != nil || len(names) == 0 {
			t.Fatalf("no file matches %s: %v", pattern, err)
		}
		for _, name := range names {
			source, err := fs.ReadFile(repository, name)
			if err != nil {
				t.Fatal(err)
			}
			pages[name] = parsePage(source)
		}
	}
	return pages
}

func parsePage(source []byte) page {
	parsed := page{anchors: map[string]bool{}}
	var visit func(ast.Node)
	visit = func(node ast.Node) {
		switch node := node.(type) {
		case *ast.Heading:
			parsed.anchors[anchor(string(node.Lines().Value(source)))] = true
		case *ast.Link:
			parsed.links = append(parsed.links, string(node.Destination))
		case *ast.Image:
			parsed.links = append(parsed.links, string(node.Destination))
		}
		for child := node.FirstChild(); child != nil; child = child.NextSibling() {
			visit(child)
		}
	}
	visit(goldmark.New(goldmark.WithExtensions(extension.Table)).Parser().Parse(text.NewReader(source)))
	return parsed
}

var punctuation = regexp.MustCompile(`[^\pL\pN _-]`)

// anchor returns the fragment that GitHub gives a heading.
func anchor(heading string) string {
	return strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(heading), ""), " ", "-")
}
