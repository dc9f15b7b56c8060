package recall

import (
	"cmp"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
)

// twigsOfAFolder is how many of a folder's children the tree shows. The folder's own page has them all.
const twigsOfAFolder = 20

// child is a document, or a folder with so many documents at any depth.
type child struct {
	Path      string
	Documents int
}

// folder is what lies directly in one.
type folder struct {
	// children has the folders first.
	children           []child
	Documents, Deleted int
}

func folderAt(all []*catalog.Entry, path string) (f folder) {
	entries, start := catalog.Below(all, path), len(startOfPaths(path))
	var documents []child
	for _, e := range entries {
		if e.Deleted() {
			f.Deleted++
			continue
		}
		f.Documents++
		end, last := start+strings.IndexByte(e.Path[start:], '/'), len(f.children)-1
		switch {
		case end < start:
			documents = append(documents, child{Path: e.Path})
		case last >= 0 && f.children[last].Path == e.Path[:end]:
			f.children[last].Documents++
		default:
			f.children = append(f.children, child{e.Path[:end], 1})
		}
	}
	slices.SortFunc(f.children, func(a, b child) int { return cmp.Compare(a.Path, b.Path) }) // "a-b/" came before "a/"
	f.children = append(f.children, documents...)
	return f
}

// branch is a folder of the tree that is open.
type branch struct {
	Path  string
	Twigs []twig
	// More counts the children that are left out.
	More int
}

type twig struct {
	child
	Current bool
	Open    *branch
}

// treeTo opens each folder from one down to a place, and shows the children around the way there.
func treeTo(all []*catalog.Entry, from, place string) *branch {
	children := folderAt(all, from).children
	onTheWay := slices.IndexFunc(children, func(c child) bool { return library.Within(place, c.Path) })
	start := max(min(onTheWay-twigsOfAFolder/2, len(children)-twigsOfAFolder), 0)
	b := &branch{Path: from, More: max(len(children)-twigsOfAFolder, 0)}
	for i := start; i < start+len(children)-b.More; i++ {
		t := twig{child: children[i], Current: children[i].Path == place}
		if t.Documents > 0 && (i == onTheWay || t.Path == library.Root) {
			t.Open = treeTo(all, t.Path, place)
		}
		b.Twigs = append(b.Twigs, t)
	}
	return b
}
