package page_test

import (
	"errors"
	"fmt"
	"html/template"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"golang.org/x/net/html"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/page"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

func TestMarkdownKeepsWordsAndLoadsNothing(t *testing.T) {
	markdown := page.Markdown{Resolve: func(target string) string { return page.Link("/docs", "path", target) }}
	for source, want := range map[string]string{
		"# Title":                           "<h3>Title</h3>",
		"a <b>c</b>":                        "<p>a &lt;b&gt;c&lt;/b&gt;</p>",
		"<script>a()</script>":              "<p>&lt;script&gt;a()&lt;/script&gt;</p>",
		"![cat](https://a.example/c.png)":   `<p><a href="https://a.example/c.png">Image: cat</a></p>`,
		"[![b](https://a.example/b)](x.md)": `<p><a href="/docs?path=x.md">Image: b</a></p>`,
		"[a *b*](javascript:a())":           "<p>a <em>b</em></p>",
		"[a](java&#115;cript:a())":          "<p>a</p>",
		"<javascript:a()>":                  "<p>javascript:a()</p>",
		"[a](//a.example)":                  "<p>a</p>",
		"see https://a.example/?a=1&b=2": `<p>see <a href="https://a.example/?a=1&amp;b=2">` +
			`https://a.example/?a=1&amp;b=2</a></p>`,
		"- [x] done":             "<ul>\n<li>☑ done</li>\n</ul>",
		strings.Repeat(">", 500): "<pre><code>" + strings.Repeat("&gt;", 500) + "</code></pre>",
	} {
		got := strings.TrimSuffix(strings.TrimPrefix(string(markdown.Render(source)), `<div class="prose">`), "</div>")
		if strings.TrimSpace(got) != want {
			t.Errorf("%.40q became %.200q, want %.200q", source, got, want)
		}
	}
}

func TestWikiLinksOpenWhatTheyName(t *testing.T) {
	markdown := page.Markdown{
		Wiki: func(name string) string { return map[string]string{"a b": "/docs?path=a&n=1"}[name] },
	}
	const link = `<a href="/docs?path=a&amp;n=1">`
	for source, want := range map[string]string{
		"[[a b]]":                       link + "a b</a>",
		"![[ a b#Top]]":                 link + "a b#Top</a>",
		"[[a b^1|<i>]]":                 link + "&lt;i&gt;</a>",
		"|x|\n|-|\n|[[a b\\|c]]|":       "<td>" + link + "c</a></td>",
		"[[other]] `[[a b]]` \\[[a b]]": "<p>[[other]] <code>[[a b]]</code> [[a b]]</p>",
		"[[a b]](https://a.example)":    `<a href="https://a.example">[a b]</a>`,
	} {
		if got := string(markdown.Render(source)); !strings.Contains(got, want) {
			t.Errorf("%q became %q, which lacks %q", source, got, want)
		}
	}
}

func TestAnyMarkdownYieldsOnlyHarmlessElements(t *testing.T) {
	pieces := strings.Split(
		"[|]|(|)|![|<|>|\n|\n\n|`|```|*|\"|'|\\|&#x6a;|javascript:x|data:text/html,x|https://a.example|<img src=x "+
			"onerror=y>|<form>|- [ ] |: | ", "|")
	pieces = append(pieces, "|", "|a|b|\n|:-|-:|\n")
	elements := strings.Fields(
		"div p a em strong del code pre ul ol li blockquote hr br h3 h4 h5 h6 table thead tbody tr th td")
	random := rand.New(rand.NewPCG(9, 9))
	for range 3000 {
		var source strings.Builder
		for range random.IntN(16) {
			source.WriteString(pieces[random.IntN(len(pieces))])
		}
		for tokens := html.NewTokenizer(
			strings.NewReader(string(page.Markdown{}.Render(source.String())))); tokens.Next() != html.ErrorToken; {
			token := tokens.Token()
			harmful := slices.ContainsFunc(token.Attr, func(a html.Attribute) bool {
				return a.Key != "class" && a.Key != "align" && a != html.Attribute{Key: "tabindex", Val: "0"} &&
					(a.Key != "href" || !strings.HasPrefix(a.Val, "https:"))
			})
			if token.Type != html.TextToken && (harmful || !slices.Contains(elements, token.Data)) {
				t.Fatalf("%q yields %s", source.String(), token)
			}
		}
	}
}

func TestAPageShowsItsProblemAndItsPartOfAList(t *testing.T) {
	templates := page.Parse(fstest.MapFS{
		"list.html": {Data: []byte(`{{count .Total "item"}} {{.Start}}:{{.End}} {{.Links}}`)},
	}, "*.html", template.FuncMap{})
	server := httptest.NewServer(page.Handler(func(w http.ResponseWriter, r *http.Request) error {
		if r.URL.Path == "/fail" {
			return errors.New("it broke")
		}
		return templates.ShowProblem(w, "list.html", page.Paginate(r, 1250, 50), sdk.Errorf(sdk.Conflict, "<taken>"))
	}))
	defer server.Close()
	for target, wants := range map[string][]string{
		"/?page=2&q=%22": {
			"409", "&lt;taken&gt;", "1,250 items 50:100", "51–100 of 1,250", `href="?page=1&amp;q=%22"`,
			`href="?page=3&amp;q=%22"`,
		},
		"/?page=99": {"1200:1250"}, "/?page=-1": {" 0:50"}, "/fail": {"500", "it broke"},
	} {
		resp, err := server.Client().Get(server.URL + target)
		if err != nil {
			t.Fatal(err)
		}
		body, _ := io.ReadAll(resp.Body)
		_ = resp.Body.Close()
		for _, want := range wants {
			if !strings.Contains(resp.Status+string(body), want) {
				t.Errorf("%s lacks %q: %s", target, want, body)
			}
		}
	}
}

func BenchmarkMarkdownAtItsWorst(b *testing.B) {
	for name, piece := range map[string]string{
		"prose": "Some *plain* words, and [a link](https://a.example).\n\n", "brackets": "[a](", "emphasis": "*a_ ",
		"code": "`a``", "cells": "a|b\n-|-\n", "references": "[a]: b\n", "lines": "a\n", "words": "a@b.www ",
		"entities": "&a", "wiki": "[[a#b|",
	} {
		for size, source := range map[string]string{
			"one":   strings.Repeat(piece, 1<<20/len(piece)),
			"many":  strings.Repeat(strings.Repeat(piece, 380/len(piece))+"\n\n", 2700),
			"small": strings.Repeat(piece, 19000/len(piece)),
		} {
			b.Run(name+"/"+size, func(b *testing.B) {
				for b.Loop() {
					page.Markdown{}.Render(source)
				}
			})
		}
	}
}

func TestARefusedFormShowsItsPageWithTheProblem(t *testing.T) {
	view := page.View(func(w http.ResponseWriter, _ *http.Request, problem error) error {
		_, err := fmt.Fprint(w, "page: ", problem)
		return err
	})
	save := func(w http.ResponseWriter, r *http.Request) error {
		if r.PostFormValue("name") == "" {
			return sdk.Invalidf("No name.")
		}
		return page.Done(w, "/things", "Saved.")
	}
	p := sdk.New("things")
	routes := page.Routes(map[string]page.Handler{"GET /things": view.Show, "POST /things": view.Submit(save)})
	p.AddPage(sdk.Page{Path: "/things", Title: "Things"}, routes)
	host := sdktest.New(t, p)
	sdktest.Contains(t, host.Visit("/things", "name", "").Body, "page: INVALID_ARGUMENT: No name.")
	saved := host.Visit("/things", "name", "a")
	sdktest.Contains(t, saved.Body+saved.Notice, "page: <nil>Saved.")
}
