// Package links finds the document that a link names.
package links

import (
	"cmp"
	"net/url"
	"path"
	"regexp"
	"strings"

	"golang.org/x/text/unicode/norm"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/plugins/recall/internal/markdown"
)

// attachment is the name of a file that Recall does not hold, so a link to it is not checked.
var attachment = regexp.MustCompile(`\.[A-Za-z][A-Za-z0-9]{1,5}$`)

// Targets has the names by which documents can be linked to.
type Targets struct {
	all []*catalog.Entry
	// endings has each path's last segments, in small letters and without the extension, as a
	// wiki link names them. Where paths share an ending, the shortest has it.
	endings map[string]string
}

// All resolves any link. all is every entry, sorted by path.
func All(all []*catalog.Entry) Targets { return targets(all, func(string) bool { return true }) }

// For resolves only the given links, and is much faster to build than All.
func For(all []*catalog.Entry, links []markdown.Link) Targets {
	names := map[string]bool{}
	for _, link := range links {
		if target := targetOf(link); target != "" {
			names[wikiName(path.Base(target))] = true
		}
	}
	return targets(all, func(documentPath string) bool {
		return len(names) > 0 && names[wikiName(path.Base(documentPath))]
	})
}

func targets(all []*catalog.Entry, wanted func(path string) bool) Targets {
	t := Targets{all, map[string]string{}}
	for _, e := range all {
		if e.Deleted() || !wanted(e.Path) {
			continue
		}
		for ending, more := wikiName(e.Path), true; more; _, ending, more = strings.Cut(ending, "/") {
			if other, taken := t.endings[ending]; !taken || len(e.Path) < len(other) {
				t.endings[ending] = e.Path
			}
		}
	}
	return t
}

func wikiName(name string) string {
	if library.IsDocument(name) {
		name = strings.TrimSuffix(name, path.Ext(name))
	}
	return strings.ToLower(strings.TrimPrefix(name, "/"))
}

// targetOf is empty for a link that leads out of Recall.
func targetOf(link markdown.Link) string {
	if link.Wiki {
		return norm.NFC.String(link.Target)
	}
	parsed, err := url.Parse(link.Target)
	if err != nil || parsed.Scheme != "" || parsed.Host != "" || !library.IsDocument(parsed.Path) {
		return ""
	}
	return norm.NFC.String(parsed.Path)
}

// Follow returns the path that a link in the document from leads to. That of a broken
// link is where its document would be. It is empty if the link is to no document.
func (t Targets) Follow(from string, link markdown.Link) (to string, broken bool) {
	target := targetOf(link)
	if target == "" {
		return "", false
	}
	beside := path.Join(path.Dir(from), target)
	if there := catalog.Below(t.all, beside); len(there) == 1 && there[0].Path == beside && !there[0].Deleted() {
		return beside, false
	}
	if link.Wiki {
		to = t.endings[wikiName(beside)]
	}
	// Obsidian writes the shortest path that names a file, in both kinds of link.
	to = cmp.Or(to, t.endings[wikiName(target)])
	switch {
	case to != "":
		return to, false
	case library.IsDocument(target):
		return beside, true
	case attachment.MatchString(target):
		return "", false
	}
	return beside + ".md", true
}
