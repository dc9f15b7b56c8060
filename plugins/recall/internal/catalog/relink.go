package catalog

import (
	"cmp"
	"net/url"
	"path"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/plugins/recall/internal/markdown"
)

// Relinking says how links must be rewritten so that after a move each leads where it did before.
type Relinking struct {
	before, after *Links
	// moves has the new path of each file that moves, and origins the reverse.
	moves, origins map[string]string
}

// Plan returns the new path of each file that m has yet to move, and how all of m changes links.
func (l *Links) Plan(m library.Moving) (left map[string]string, _ *Relinking) {
	left, moves := map[string]string{}, map[string]string{}
	// undone has what the paths that m has changed already held before it. Nil stands for nothing.
	undone := map[string]*Entry{}
	for _, e := range l.files {
		if to := m.PathAfter(e.Path); e.MovedTo == to && e.Written.After(m.Began) && l.has(to) {
			undone[e.Path], undone[to], moves[e.Path] = At(l.files, to).at(e.Path), nil, to
		}
	}
	for _, e := range l.files {
		// What has moved up can be in the folder still, as a/b/b/x is after a move of a/b to a.
		if _, arrived := undone[e.Path]; arrived || e.Deleted() || !library.Within(e.Path, m.From) {
			continue
		}
		if to, err := library.FilePath(m.PathAfter(e.Path)); err == nil && !l.has(to) {
			left[e.Path], moves[e.Path] = to, to
		}
	}
	files := make([]*Entry, 0, len(l.files))
	for _, e := range l.files {
		if was, changed := undone[e.Path]; !changed {
			files = append(files, e)
		} else if was != nil {
			files = append(files, was)
		}
	}
	return left, newLinks(newListing(files), m.Vaults).relinking(moves, m.VaultsAfter())
}

func (l *listing) has(path string) bool {
	e := At(l.files, path)
	return e != nil && !e.Deleted()
}

// at is what links know of an entry, under another path.
func (e *Entry) at(path string) *Entry {
	return &Entry{Path: path, Names: append([]Name{fileName(path)}, e.Names[1:]...), Links: e.Links}
}

// relinking plans for moves, after which vaults are the folders that are vaults.
func (l *Links) relinking(moves map[string]string, vaults []string) *Relinking {
	origins := make(map[string]string, len(moves))
	var files []*Entry
	for _, e := range l.files {
		if to, moving := moves[e.Path]; moving {
			origins[to] = e.Path
			e = e.at(to)
		}
		// Without old paths, so that a link is right in an exported folder too.
		if !e.Deleted() {
			files = append(files, e)
		}
	}
	return &Relinking{l, newLinks(newListing(files), vaults), moves, origins}
}

func (p *Relinking) newPath(old string) string { return cmp.Or(p.moves[old], old) }

// Documents lists, by their paths after the move, those that have a link to rewrite.
func (p *Relinking) Documents() (paths []string) {
	names := map[Name]bool{}
	for from, to := range p.moves {
		names[fileName(to)] = true
		for _, name := range At(p.before.files, from).Names {
			names[name] = true
		}
	}
	for _, e := range p.before.documents {
		_, moving := p.moves[e.Path]
		if slices.ContainsFunc(e.Links, func(r Reference) bool {
			return (moving || names[r.Name]) && p.lost(e.Path, r) != ""
		}) {
			paths = append(paths, p.newPath(e.Path))
		}
	}
	return paths
}

// lost returns the new path of a link's file if the link would no longer reach it, or else "".
func (p *Relinking) lost(from string, r Reference) string {
	was := p.before.resolve(from, r)
	if was == nil {
		return ""
	}
	to := p.newPath(was.Path)
	now := p.after.find(p.newPath(from), r, byPath)
	if now == nil && r.Wiki {
		now = p.after.nearest(p.newPath(from), r, byAlias)
	}
	// Other programs read an ordinary link only as a path from its folder, so it must stay as near to that as it was.
	if now != nil && now.Path == to &&
		(r.Wiki || exactness(p.newPath(from), r.Target, to) >= exactness(from, r.Target, was.Path)) {
		return ""
	}
	return to
}

// exactness is 2 if a target is the path from one file to another, and 1 if it is but for letter case or extension.
func exactness(from, target, to string) int {
	switch written := path.Join(parent(from), target); {
	case written == to:
		return 2
	case key(written) == key(to):
		return 1
	}
	return 0
}

// Target returns what a link must say, in the document that has this path after the move.
func (p *Relinking) Target(from string, link markdown.Link) string {
	r := ReferenceOf(link)
	if r.Target == "" {
		return link.Target
	}
	to := p.lost(cmp.Or(p.origins[from], from), r)
	switch {
	case to == "":
		return link.Target
	case !link.Wiki:
		written, _, _ := strings.Cut(link.Target, "#")
		return escapePath(relativePath(from, to)) + link.Target[len(written):]
	}
	name := p.shortestName(from, to, library.IsDocument(r.Target))
	if strings.ContainsAny(name, `[]|#^"`) { // a wiki link cannot say this, and still leads there by the old path
		return link.Target
	}
	return name
}

// shortestName is the file's name if Obsidian could not mistake that, or else its path in the vault or from the folder.
func (p *Relinking) shortestName(from, to string, withExtension bool) string {
	vault := p.after.Vault(from)
	names := []string{path.Base(to), strings.TrimPrefix(to, vault+"/"), relativePath(from, to)}
	if !library.Within(to, vault) {
		names = names[2:]
	} else if len(Below(p.after.endingsOf(fileName(to))[key(names[0])], vault)) > 1 {
		names = names[1:]
	}
	for _, name := range names {
		if !withExtension && library.IsDocument(name) {
			name = strings.TrimSuffix(name, path.Ext(name))
		}
		if e := p.after.find(from, Reference{name, true, fileName(name)}, byPath); e != nil && e.Path == to {
			return name
		}
	}
	return relativePath(from, to)
}

// relativePath leads from the folder of one file to another file.
func relativePath(from, to string) (way string) {
	folder := parent(from)
	for ; !library.Within(parent(to), folder); folder = parent(folder) {
		way += "../"
	}
	return way + strings.TrimPrefix(to, folder+"/")
}

// escapePath escapes what would end or change a link, and leaves the letters of any script readable.
func escapePath(target string) string {
	var escaped strings.Builder
	for _, r := range target {
		if strings.ContainsRune(" %#?:&()<>[]|`\"", r) {
			escaped.WriteString(strings.ReplaceAll(url.QueryEscape(string(r)), "+", "%20"))
		} else {
			escaped.WriteRune(r)
		}
	}
	return escaped.String()
}
