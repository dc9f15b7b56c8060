package share

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/bmatcuk/doublestar/v4"
	"golang.org/x/text/unicode/norm"
)

const (
	maxGlob     = 256
	maxContains = 1024
	// Matching tries every combination of alternatives.
	maxAlternations = 2
)

// Query is a search. Name and Contains each ignore letter case, unless they hold a capital.
type Query struct {
	// Path is the folder or file to search. Without one, it is every share.
	Path string
	// Name is a glob for a name or, if it holds a slash, for a path below Path.
	Name string
	// Contains is a text to find within a line.
	Contains string
	// Cursor is the NextCursor of the page before.
	Cursor string
	Limit  int
	// Deadline ends the page early. Every page makes some progress.
	Deadline time.Time
}

// Match is an entry, or with Query.Contains a line of it.
type Match struct {
	Path     string    `json:"path"`
	Type     string    `json:"type,omitempty"`
	Size     *int64    `json:"size_bytes,omitempty"`
	Modified time.Time `json:"modified,omitzero"`
	Line     int64     `json:"line,omitempty"`
	Text     string    `json:"text,omitempty"`
}

// Found is a page of matches, in the order of their names.
type Found struct {
	Matches    []Match `json:"matches"`
	Truncated  bool    `json:"truncated"`
	NextCursor string  `json:"next_cursor,omitempty"`
	// TimedOut says that the deadline ended the page, and not the limit.
	TimedOut   bool `json:"timed_out,omitempty"`
	Binary     int  `json:"binary_skipped,omitempty"`
	Unreadable int  `json:"unreadable,omitempty"`
}

// cursor is where a search goes on. It names only what list_dir would show, and is only ever compared with names,
// so a forged one reaches nothing.
type cursor struct {
	Root int `json:"r,omitempty"`
	// Names lead from the root to the next entry. They are bytes, since a name need not be UTF-8.
	Names [][]byte `json:"n,omitempty"`
	textPosition
}

func (c cursor) String() string {
	data, _ := json.Marshal(c) // it has only numbers and bytes
	return base64.RawURLEncoding.EncodeToString(data)
}

func parseCursor(text string) (c cursor, err error) {
	if text == "" {
		return c, nil
	}
	data, err := base64.RawURLEncoding.DecodeString(text)
	if err != nil || json.Unmarshal(data, &c) != nil || c.Root < 0 || c.Offset < 0 || c.Lines < 0 {
		return c, errors.New("cursor must be the next_cursor of an earlier page of the same search")
	}
	return c, nil
}

// errPageEnds stops a search that has set its NextCursor.
var errPageEnds = errors.New("the page ends")

type search struct {
	Found
	ctx        context.Context
	query      Query
	foldName   bool
	text       *textSearch // nil without Query.Contains
	from       cursor
	roots      []fs.FileInfo
	root       int
	progressed bool
}

// Find searches what list_dir and read_file would show. It follows no link below the path.
func (f *Folders) Find(ctx context.Context, query Query) (Found, error) {
	s, err := newSearch(ctx, query)
	if err != nil {
		return Found{}, err
	}
	paths := []string{query.Path}
	if query.Path == "" {
		paths = nil
		for _, share := range f.folders {
			if !s.isRoot(share.info) {
				paths, s.roots = append(paths, share.given), append(s.roots, share.info)
			}
		}
	}
	for s.root = s.from.Root; s.root < len(paths) && err == nil; s.root++ {
		var root *Item
		if root, err = f.Open(paths[s.root]); err == nil {
			err = s.searchRoot(root)
			root.Close()
		} else if query.Path == "" { // one share that is gone must not hide the others
			s.Unreadable++
			err = nil
		}
		s.from = cursor{}
	}
	if errors.Is(err, errPageEnds) {
		err = nil
	}
	return s.Found, err
}

func newSearch(ctx context.Context, query Query) (*search, error) {
	query.Name = norm.NFC.String(strings.TrimPrefix(query.Name, "./"))
	switch {
	case len(query.Name) > maxGlob || strings.Count(query.Name, "{") > maxAlternations:
		return nil, fmt.Errorf("name may have %d bytes, and %d pairs of braces", maxGlob, maxAlternations)
	case !doublestar.ValidatePattern(query.Name):
		return nil, fmt.Errorf("name %q is not a valid glob; write a literal [ or { after a backslash", query.Name)
	case strings.HasPrefix(query.Name, "/"):
		return nil, errors.New("name is matched below path; give the folder as path")
	case len(query.Contains) > maxContains || strings.ContainsAny(query.Contains, "\r\n"):
		return nil, fmt.Errorf("contains must be one line of at most %d bytes", maxContains)
	}
	from, err := parseCursor(query.Cursor)
	s := &search{
		Found: Found{Matches: []Match{}}, ctx: ctx, query: query, from: from, foldName: !hasCapital(query.Name),
	}
	if query.Contains != "" {
		s.text = newTextSearch(query.Contains)
	}
	return s, err
}

func hasCapital(text string) bool { return strings.ToLower(text) != text }

func (s *search) isRoot(info fs.FileInfo) bool {
	return slices.ContainsFunc(s.roots, func(root fs.FileInfo) bool { return os.SameFile(root, info) })
}

func (s *search) searchRoot(root *Item) error {
	switch {
	case root.Info.IsDir():
		return s.searchFolder(root, nil, s.from.Names)
	case !s.nameMatches([]string{root.baseName()}):
		return nil
	case s.text != nil:
		return s.searchText(root, nil, s.from.textPosition)
	}
	return s.addEntry(root.Path, root.Info, nil)
}

// searchFolder searches the folder that names lead to, from the entry that resume leads to.
func (s *search) searchFolder(dir *Item, names []string, resume [][]byte) error {
	children, err := dir.sortedNames()
	if err != nil {
		s.Unreadable++
		return nil
	}
	if len(resume) > 0 {
		first, found := slices.BinarySearch(children, string(resume[0]))
		if children = children[first:]; !found {
			resume = nil
		}
	}
	for _, child := range children {
		if err := s.searchEntry(dir, append(slices.Clip(names), child), resume); err != nil {
			return err
		}
		resume = nil
	}
	return nil
}

// searchEntry searches the last of names. If resume is set, the cursor is at that entry or below it.
func (s *search) searchEntry(dir *Item, names []string, resume [][]byte) error {
	name := names[len(names)-1]
	info, err := dir.lookupListed(name)
	if err != nil {
		s.countUnreadable(err)
		return nil
	}
	path := filepath.Join(dir.Path, name)
	matches := s.nameMatches(names)
	if len(resume) <= 1 { // or the page before has dealt with the entry itself
		if err := s.checkTime(names, textPosition{}); err != nil {
			return err
		}
		if matches && s.text == nil {
			if err := s.addEntry(path, info, names); err != nil {
				return err
			}
		}
	}
	isText := matches && s.text != nil && info.Mode().IsRegular()
	// A share within a share gets its own turn.
	if !isText && (!info.IsDir() || s.isRoot(info)) || len(path) > maxPath {
		return nil
	}
	item, err := dir.openChild(name, info)
	if err != nil {
		s.countUnreadable(err)
		return nil
	}
	defer item.Close()
	item.Path = path
	switch {
	case item.Info.IsDir():
		return s.searchFolder(item, names, resume[min(1, len(resume)):])
	case !isText: // it has been replaced
		return nil
	case len(resume) == 1:
		return s.searchText(item, names, s.from.textPosition)
	}
	return s.searchText(item, names, textPosition{})
}

func (s *search) countUnreadable(err error) {
	if !isHidden(err) && !errors.Is(err, errPrivate) && !errors.Is(err, fs.ErrNotExist) {
		s.Unreadable++
	}
}

func (s *search) nameMatches(names []string) bool {
	if s.query.Name == "" {
		return true
	}
	name := names[len(names)-1]
	if strings.Contains(s.query.Name, "/") {
		name = strings.Join(names, "/")
	}
	if s.foldName {
		name = strings.ToLower(name)
	}
	// macOS may store a letter and its accent apart.
	return doublestar.MatchUnvalidated(s.query.Name, norm.NFC.String(name))
}

func (s *search) addEntry(path string, info fs.FileInfo, names []string) error {
	entry := describe("", info)
	return s.add(Match{Path: path, Type: entry.Type, Size: &entry.Size, Modified: entry.Modified}, names,
		textPosition{})
}

func (s *search) searchText(file *Item, names []string, from textPosition) error {
	s.progressed = true // scan reads on before it pauses
	err := s.text.scan(file.file, file.Info.Size(), from,
		func(at textPosition) error { return s.checkTime(names, at) },
		func(at textPosition, text string) error {
			return s.add(Match{Path: file.Path, Line: at.Lines + 1, Text: text}, names, at)
		})
	switch {
	case errors.Is(err, errBinary):
		s.Binary++
	case errors.Is(err, errPageEnds) || s.ctx.Err() != nil:
		return err
	case err != nil:
		s.Unreadable++
	}
	return nil
}

// add ends a full page only at a further match, so that a truncated page is never the last.
func (s *search) add(match Match, names []string, at textPosition) error {
	if len(s.Matches) >= s.query.Limit {
		return s.endPage(names, at)
	}
	s.Matches = append(s.Matches, match)
	return nil
}

// checkTime is called before each step of work.
func (s *search) checkTime(names []string, at textPosition) error {
	if s.ctx.Err() != nil {
		return context.Cause(s.ctx)
	}
	if s.progressed && time.Now().After(s.query.Deadline) {
		s.TimedOut = true
		return s.endPage(names, at)
	}
	s.progressed = true
	return nil
}

func (s *search) endPage(names []string, at textPosition) error {
	next := cursor{Root: s.root, textPosition: at}
	for _, name := range names {
		next.Names = append(next.Names, []byte(name))
	}
	s.Truncated, s.NextCursor = true, next.String()
	return errPageEnds
}
