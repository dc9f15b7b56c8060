package page_test

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"golang.org/x/net/html"

	"github.com/nexusd/nexusd/sdk/page"
)

var obsidian = page.Markdown{
	Obsidian: true, Anchors: true, KeepLines: true,
	Resolve: func(target string) string { return page.Link("/n", "p", strings.Split(target, "#")[0]) },
	Wiki:    func(name string) string { return page.Link("/n", "p", name) },
	Tag:     func(name string) string { return page.Link("/t", "q", name) },
	Image: func(target string, _ bool) string {
		return map[string]string{"cat.png": "/cat"}[target]
	},
}

func TestObsidianNotesRenderAsTheirAuthorsSawThem(t *testing.T) {
	for source, want := range map[string]string{
		"one\ntwo":                  "<p>one<br>\ntwo</p>",
		"> [!NOTE]\n> Text":         "<div class=\"callout\"><div>Note</div>\n<p>Text</p>\n</div>",
		"> [!warning] *Hot* <b>":    `<div class="callout warn"><div><em>Hot</em> &lt;b&gt;</div>`,
		"> [!tip]- Why\n> - a":      "<details class=\"callout good\"><summary>Why</summary>\n<ul>",
		"> [!bug]+\n> > [!todo] In": "bad\" open><summary>Bug</summary>\n<div class=\"callout\"><div>In</div>",
		"> [!info] T\n> |a|\n> |-|": "<div>T</div>\n<table",
		"> [!info] T\n> ---\n> a":   "<div>T</div>",
		"> plain [!note]":           "<blockquote>\n<p>plain [!note]</p>",
		"- [ ] a\n- [x] b":          "<li class=\"task\">☐ a</li>\n<li class=\"task\">☑ b</li>",
		"|a|\n|-|\n|b<br>c `<br>`|": "<td>b<br>c <code>&lt;br&gt;</code></td>",
		"==a *b*== and a == b":      "<mark>a <em>b</em></mark> and a == b",
		"## What's *new*?\n## Whats new": `<h4 id="h-whats-new">What's <em>new</em>?</h4>` + "\n" +
			`<h4 id="h-whats-new-1">`,
		"# 安装 Été":                `id="h-安装-été"`,
		"[[a#What's new?]]":       `<a href="/n?p=a#h-whats-new">a › What's new?</a>`,
		"[[a#One#Two|b]]":         `<a href="/n?p=a#h-two">b</a>`,
		"[b](a.md#whats-new)":     `<a href="/n?p=a.md#h-whats-new">b</a>`,
		"[[#Top]] [c](#My%20Top)": `<a href="#h-top">Top</a> <a href="#h-my-top">c</a>`,
		"A fact. ^f1\n\n[[a#^f1|b]] 2^3": `<p>A fact. <span id="b-f1"></span></p>` + "\n" +
			`<p><a href="/n?p=a#b-f1">b</a> 2^3`,
		"![[cat.png|300]]":              `<img src="/cat" alt="cat.png" loading="lazy" width="300">`,
		"![A \"cat\"](cat.png)":         `<img src="/cat" alt="A &quot;cat&quot;" loading="lazy">`,
		"![x](https://a.example/c.png)": `<a href="https://a.example/c.png">Image: x</a>`,
		"#a/b, #12 c#d `#e`":            `<a href="/t?q=a%2Fb" class="tag">#a/b</a>, #12 c#d <code>#e</code>`,
		"a[^1]\n\n[^1]: Note":           `<li id="fn:1">`,
	} {
		if got := string(obsidian.Render(source)); !strings.Contains(got, want) {
			t.Errorf("%q became %q, which lacks %q", source, got, want)
		}
	}
}

func TestAnyObsidianNoteYieldsOnlyHarmlessElements(t *testing.T) {
	pieces := append(strings.Split("[[,]],![[,cat.png,#,^,|,\n,\n\n,> ,> [!,note,]-,] ,==,\",',<br>,<br onx=y>,<,>,# ,"+
		"- [ ] ,[^a],[^a]: ,![,](,),javascript:x,&#34;, ,\t,---,`,\\", ","), "|a|\n|-|\n")
	elements := strings.Fields("div p a em strong del code pre ul ol li blockquote hr br h3 h4 h5 h6 table thead " +
		"tbody tr th td details summary mark span img sup")
	attributes := strings.Fields("class align tabindex open alt loading width role title")
	random := rand.New(rand.NewPCG(21, 1))
	for range 5000 {
		source := ""
		for range random.IntN(14) {
			source += pieces[random.IntN(len(pieces))]
		}
		tokens := html.NewTokenizer(strings.NewReader(string(obsidian.Render(source))))
		for tokens.Next() != html.ErrorToken {
			token := tokens.Token()
			harmful := slices.ContainsFunc(token.Attr, func(a html.Attribute) bool {
				starts := map[string][]string{"href": {"/n", "/t", "#"}, "src": {"/cat"}, "id": {"h-", "b-", "fn"}}
				return !slices.Contains(attributes, a.Key) &&
					!slices.ContainsFunc(starts[a.Key], func(start string) bool {
						return strings.HasPrefix(a.Val, start)
					})
			})
			if token.Type != html.TextToken && (harmful || !slices.Contains(elements, token.Data)) {
				t.Fatalf("%q yields %s", source, token)
			}
		}
	}
}
