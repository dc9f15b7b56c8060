package catalog

import (
	"cmp"
	"context"
	"hash/fnv"
	"html"
	"maps"
	"net/url"
	"path"
	"slices"
	"strings"

	"golang.org/x/text/unicode/norm"

	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/plugins/recall/internal/markdown"
	"github.com/nexusd/nexusd/sdk/textutil"
)

// Name is a hash of a file's name or of an alias, as a link spells it.
type Name uint64

// key makes paths equal that a link does not tell apart: letter case and a document's extension do not count.
func key(target string) string {
	if library.IsDocument(target) {
		target = strings.TrimSuffix(target, path.Ext(target))
	}
	return strings.ToLower(target)
}

func nameOf(text string) Name {
	hash := fnv.New64a()
	hash.Write([]byte(key(text)))
	return Name(hash.Sum64())
}

func fileName(target string) Name { return nameOf(path.Base(target)) }

// Reference is what a link says of the file that it leads to.
type Reference struct {
	// Target is a path or a name, decoded and without its heading.
	Target string
	Wiki   bool
	Name   Name
}

var escapedPunctuation = textutil.NewRegexp(`\\([[:punct:]])`)

// ReferenceOf has no Target for a link that leads out of Recall, or to a place in its own document.
func ReferenceOf(link markdown.Link) Reference {
	target := link.Target
	if !link.Wiki {
		target, _, _ = strings.Cut(html.UnescapeString(escapedPunctuation.ReplaceAllString(target, "$1")), "#")
		if parsed, err := url.Parse(target); err == nil && parsed.Scheme+parsed.Host == "" {
			target = parsed.Path
		} else if err == nil || strings.Contains(target, "//") { // what remains is a name such as 100%.md
			target = ""
		}
	}
	target = norm.NFC.String(target)
	return Reference{target, link.Wiki, fileName(target)}
}

func (e *Entry) addLinks(p Parsed) {
	for _, alias := range p.Aliases() {
		e.Names = append(e.Names, nameOf(norm.NFC.String(strings.TrimSpace(alias))))
	}
	if library.IsPlainText(e.Path) {
		return
	}
	seen := map[Reference]bool{}
	for _, link := range p.Links() {
		if r := ReferenceOf(link); r.Target != "" && !seen[r] {
			seen[r] = true
			r.Target = strings.Clone(r.Target) // or the entry would keep the whole text
			e.Links = append(e.Links, r)
		}
	}
	e.Links = slices.Clone(e.Links)
}

func byName(files []*Entry) map[Name][]*Entry {
	named := make(map[Name][]*Entry, len(files))
	for _, e := range files {
		for _, name := range e.Names {
			named[name] = append(named[name], e)
		}
	}
	return named
}

func byDestination(files []*Entry) map[string][]string {
	cameFrom := map[string][]string{}
	for _, e := range files {
		if e.MovedTo != "" {
			cameFrom[e.MovedTo] = append(cameFrom[e.MovedTo], e.Path)
		}
	}
	return cameFrom
}

// maxMoves bounds how far a file's moves are followed.
const maxMoves = 100

// Links resolves links as of one moment. It remembers its answers, and is for one goroutine.
type Links struct {
	*listing
	vaults map[string]bool
	// endings has the files of each name that was asked for, under each key that their paths end with.
	endings map[Name]map[string][]*Entry
	best    map[search]*Entry
}

// search is one step of looking for the nearest file.
type search struct {
	folder, vault, target string
	by                    match
}

// match is a way in which a file can answer to a link.
type match int

const (
	byPath match = iota
	byAlias
	byOldPath
)

// Links returns the resolver for the files as they now are.
func (c *Catalog) Links(ctx context.Context) (*Links, error) {
	l, err := c.list(ctx)
	folders, errVaults := library.Vaults(ctx)
	if err := cmp.Or(err, errVaults); err != nil {
		return nil, err
	}
	links := newLinks(l, folders)
	// Where no import has recorded a vault, a top folder with an imported file is taken for one.
	for rest := l.documents; len(rest) > 0; {
		e := rest[0]
		if rest = rest[1:]; !e.Imported {
			continue
		}
		if vault := links.Vault(e.Path); vault != "" && vault != e.Path {
			rest = rest[From(rest, vault+"0"):] // 0 follows /
		} else if parts := strings.SplitN(e.Path, "/", 3); vault == "" && len(parts) == 3 && !IsCard(e.Path) {
			links.vaults[parts[0]+"/"+parts[1]] = true
		}
	}
	return links, nil
}

func newLinks(l *listing, vaults []string) *Links {
	links := &Links{l, map[string]bool{}, map[Name]map[string][]*Entry{}, map[search]*Entry{}}
	for _, folder := range vaults {
		links.vaults[folder] = true
	}
	return links
}

// Files has every entry by path, with attachments and deleted ones. Do not change the slice.
func (l *Links) Files() []*Entry { return l.files }

// Vaults lists the folders that are vaults.
func (l *Links) Vaults() []string { return slices.Sorted(maps.Keys(l.vaults)) }

// parent is "" above a top folder.
func parent(target string) string { return target[:max(strings.LastIndexByte(target, '/'), 0)] }

// Vault returns the innermost vault that is or has a path, or else "".
func (l *Links) Vault(target string) string {
	for target != "" && !l.vaults[target] {
		target = parent(target)
	}
	return target
}

// reaches reports whether a link by name may lead from a vault to a file. As in Obsidian, it may lead into a vault
// within. recall/docs is where Recall's own documents are too, so it shares with all that is in no vault instead.
func (l *Links) reaches(vault string, e *Entry) bool {
	if vault != library.Docs {
		return library.Within(e.Path, vault)
	}
	theirs := l.Vault(e.Path)
	return theirs == vault || theirs == ""
}

// hasExtension matches the name of an attachment, and few names of notes.
var hasExtension = textutil.NewRegexp(`\.[A-Za-z][A-Za-z0-9]{1,9}$`)

// Follow returns the path that a link in the document from leads to. That of a broken link
// is where its document would be. It is empty if the link is to no document and no stored file.
func (l *Links) Follow(from string, link markdown.Link) (to string, broken bool) {
	r := ReferenceOf(link)
	if r.Target == "" {
		return "", false
	}
	if e := l.resolve(from, r); e != nil {
		return e.Path, false
	}
	beside := path.Join(parent(from), r.Target)
	switch {
	case library.IsDocument(r.Target):
		return beside, true
	case !r.Wiki || hasExtension.MatchString(r.Target):
		return "", false
	}
	return beside + ".md", true
}

// resolve also follows the moves that a link has not been rewritten for.
func (l *Links) resolve(from string, r Reference) *Entry {
	e := l.find(from, r, byPath)
	if e == nil && r.Wiki {
		e = l.nearest(from, r, byAlias)
	}
	if e == nil {
		e = l.find(from, r, byOldPath)
	}
	if e == nil && (!r.Wiki || r.Target[0] == '.') { // it may be a path from where its document was
		for _, old := range l.oldPaths(from) {
			beside := path.Join(parent(old), r.Target)
			e = cmp.Or(e, l.at(beside, r, byPath), l.at(beside, r, byOldPath))
		}
	}
	for moves := 0; e != nil && e.MovedTo != "" && moves < maxMoves; moves++ {
		e = At(l.files, e.MovedTo)
	}
	if e == nil || e.Deleted() {
		return nil
	}
	return e
}

// find takes the target for a path from the document's folder, then for one from the top of its vault or of Recall,
// and then for the end of a path, since Obsidian writes the shortest that names a file.
func (l *Links) find(from string, r Reference, by match) *Entry {
	var folders []string
	if r.Target[0] != '/' {
		folders = append(folders, parent(from))
	}
	if r.Target[0] != '.' && strings.Contains(r.Target, "/") {
		folders = append(folders, l.Vault(from), "")
	}
	for _, folder := range folders {
		if e := l.at(strings.TrimPrefix(path.Join(folder, r.Target), "/"), r, by); e != nil {
			return e
		}
	}
	return l.nearest(from, r, by)
}

// at returns the file that has a whole path, but for its key.
func (l *Links) at(target string, r Reference, by match) (best *Entry) {
	whole := key(target)
	for _, e := range l.endingsOf(r.Name)["/"+whole] {
		if e.answers(r, by) && (best == nil || compareFit(e, best, r.Target) < 0) {
			best = e
		}
	}
	return best
}

func (e *Entry) answers(r Reference, by match) bool {
	switch {
	case by == byAlias:
		return slices.Contains(e.Names[1:], r.Name)
	case library.IsDocument(r.Target) && !library.IsDocument(e.Path):
		return false
	case by == byOldPath:
		return e.MovedTo != ""
	}
	return !e.Deleted()
}

// nearest looks in the document's folder, and then in each one above it, with all that they hold.
func (l *Links) nearest(from string, r Reference, by match) *Entry {
	target := strings.TrimPrefix(r.Target, "/")
	candidates := l.endingsOf(r.Name)[key(target)]
	if by == byAlias {
		r.Name = nameOf(r.Target)
		candidates = l.named()[r.Name]
	}
	if len(candidates) == 0 {
		return nil
	}
	for s := (search{parent(from), l.Vault(from), target, by}); ; s.folder = parent(s.folder) {
		best, known := l.best[s]
		if !known {
			below := Below(candidates, s.folder)
			for _, e := range below {
				if e.answers(r, by) && l.reaches(s.vault, e) && (best == nil || compareFit(e, best, target) < 0) {
					best = e
				}
			}
			if len(below) > 1 {
				l.best[s] = best
			}
		}
		if best != nil || s.folder == "" {
			return best
		}
	}
}

// compareFit prefers the file with fewer folders above it, then that with the link's own spelling, then Markdown.
func compareFit(a, b *Entry, target string) int {
	spelling := func(e *Entry) int {
		name, written := path.Base(e.Path), path.Base(target)
		return slices.Index([]bool{name == written, name == written+".md", !library.IsPlainText(name), true}, true)
	}
	return cmp.Or(cmp.Compare(strings.Count(a.Path, "/"), strings.Count(b.Path, "/")),
		cmp.Compare(spelling(a), spelling(b)))
}

// endingsOf has a whole path with a slash before it.
func (l *Links) endingsOf(name Name) map[string][]*Entry {
	endings, known := l.endings[name]
	if known || len(l.named()[name]) == 0 {
		return endings
	}
	endings = map[string][]*Entry{}
	for _, e := range slices.Compact(slices.Clone(l.named()[name])) { // an alias may repeat the file's name
		for ending, more := "/"+key(e.Path), true; more; _, ending, more = strings.Cut(ending, "/") {
			endings[ending] = append(endings[ending], e)
		}
	}
	l.endings[name] = endings
	return endings
}

// Backlinks lists the other documents that link to a file, by path.
func (l *Links) Backlinks(to string) (paths []string) {
	target := At(l.files, to)
	if target == nil {
		return nil
	}
	names := slices.Clone(target.Names)
	for _, old := range l.oldPaths(to) {
		names = append(names, fileName(old))
	}
	slices.Sort(names)
	for _, e := range l.documents {
		if e != target && slices.ContainsFunc(e.Links, func(r Reference) bool {
			_, named := slices.BinarySearch(names, r.Name)
			return named && l.resolve(e.Path, r) == target
		}) {
			paths = append(paths, e.Path)
		}
	}
	return paths
}

// oldPaths are those that a file had before its moves, the latest first.
func (l *Links) oldPaths(file string) []string {
	paths := slices.Clone(l.cameFrom()[file])
	for i := 0; i < len(paths) && len(paths) < maxMoves; i++ {
		paths = append(paths, l.cameFrom()[paths[i]]...)
	}
	return paths
}
