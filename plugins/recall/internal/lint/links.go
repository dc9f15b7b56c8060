package lint

import (
	"net/url"
	"path"
	"regexp"
	"strings"

	"golang.org/x/text/unicode/norm"

	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/plugins/recall/internal/markdown"
)

// attachment is the name of a file that Recall does not hold, and so cannot judge.
var attachment = regexp.MustCompile(`\.[A-Za-z][A-Za-z0-9]{1,5}$`)

// targets has the names by which documents can be linked to.
type targets struct {
	paths map[string]bool
	// endings has each path's last segments, in small letters and without the extension, as a wiki link names them.
	endings map[string]bool
}

func newTargets() targets { return targets{map[string]bool{}, map[string]bool{}} }

func wikiName(name string) string {
	if library.IsDocument(name) {
		name = strings.TrimSuffix(name, path.Ext(name))
	}
	return strings.ToLower(strings.TrimPrefix(name, "/"))
}

func (t targets) add(documentPath string) {
	t.paths[documentPath] = true
	for ending, more := wikiName(documentPath), true; more; _, ending, more = strings.Cut(ending, "/") {
		t.endings[ending] = true
	}
}

func (t targets) broken(from string, link markdown.Link) bool {
	target := link.Target
	if !link.Wiki {
		parsed, err := url.Parse(target)
		if err != nil || parsed.Scheme != "" || parsed.Host != "" || !library.IsDocument(parsed.Path) {
			return false
		}
		target = parsed.Path
	}
	target = norm.NFC.String(target)
	beside := path.Join(path.Dir(from), target)
	if !link.Wiki {
		// Obsidian also writes the shortest path that names a file.
		return !t.paths[beside] && !t.endings[wikiName(target)]
	}
	return target != "" && !t.endings[wikiName(target)] && !t.endings[wikiName(beside)] && (library.IsDocument(target) || !attachment.MatchString(target))
}
