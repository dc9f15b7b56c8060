// Package library stores Recall's documents with their revisions. It is the one
// place that writes, and holds the rules for what may be stored.
package library

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"iter"
	"path"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"

	"github.com/nexusd/nexusd/plugins/recall/internal/markdown"
	"github.com/nexusd/nexusd/sdk"
)

// MaxSize is the largest document, in bytes.
const MaxSize = 1 << 20

const (
	documentPrefix = "document/"
	revisionPrefix = "revision/"
	changePrefix   = "change/"
	receiptPrefix  = "receipt/"
	sequenceKey    = "sequence"
)

// Revision says who changed a document, and when.
type Revision struct {
	Number int    `json:"revision"`
	Action string `json:"action"`
	By
	Time    time.Time `json:"time"`
	Size    int       `json:"size_bytes"`
	Deleted bool      `json:"deleted,omitempty"`
	// A move is a deletion that has MovedTo, and a revision at that path that has MovedFrom.
	MovedTo   string `json:"moved_to,omitempty"`
	MovedFrom string `json:"moved_from,omitempty"`
	// Continues, if set, is the revision under MovedFrom that came before this one.
	Continues int `json:"continues,omitempty"`
}

// By names the credential that made a revision, and its user, as they were then called.
type By struct {
	Author   string `json:"author"`
	AuthorID string `json:"author_id"`
	// User is empty if the revision is older than users, or was made by a plugin.
	User   string `json:"user,omitempty"`
	UserID string `json:"user_id,omitempty"`
}

// Who puts the user first, since they can give a credential any name, such as another person's.
func (b By) Who() string {
	if b.User == "" || b.User == b.Author {
		return b.Author
	}
	return b.User + " (" + b.Author + ")"
}

// Byline is the author in results whose schema has no place for a user. The first user needs no mention.
func (b By) Byline() string {
	if b.UserID == sdk.FirstUser {
		return b.Author
	}
	return b.Who()
}

type byKey struct{}

// byOf returns who makes the changes of ctx.
func byOf(ctx context.Context) By {
	if by, ok := ctx.Value(byKey{}).(By); ok {
		return by
	}
	caller := sdk.CallerOf(ctx)
	return By{caller.Name, caller.ID, caller.User.Name, caller.User.ID}
}

// ImportAction is the Action of a revision that came from a file.
const ImportAction = "import"

// Document is the latest revision under a path. Its Number is zero if there never was one.
type Document struct {
	Path string `json:"-"`
	Revision
	// Modified is the Time, or that of an imported file.
	Modified time.Time `json:"modified"`
	// Sequence numbers the changes of all documents.
	Sequence uint64 `json:"sequence"`
	// Deletion is the same for all that one call deleted.
	Deletion time.Time `json:"deletion,omitzero"`
	// Purged is a deleted document of which nothing is left to restore.
	Purged bool `json:"purged,omitempty"`
	// File is as it was imported, with any byte order mark and CRLF. A deleted document keeps it.
	// That of an attachment is a Blob.
	File []byte `json:"-"`

	version uint64
}

// Exists reports whether the document is there to be read.
func (d Document) Exists() bool { return d.Number > 0 && !d.Deleted }

// Text is the File as clean text.
func (d Document) Text() string { return markdown.Decode(d.File) }

// Missing returns the error for a document that does not exist, or else nil.
func (d Document) Missing() error {
	switch {
	case d.Exists():
		return nil
	case d.MovedTo != "":
		return sdk.Errorf(sdk.NotFound, "%s was moved to %s.", d.Path, d.MovedTo)
	case d.Deleted && !d.Purged:
		return sdk.Errorf(sdk.NotFound, "%s was deleted. The action undelete of recall_write brings it back.", d.Path)
	}
	return sdk.Errorf(sdk.NotFound,
		"There is no document %s. recall_search and recall_maintain's list find those that exist.", d.Path)
}

// A record is one line of JSON, and then bytes.
func encode(header any, rest []byte) []byte {
	line, _ := json.Marshal(header) // plain fields always encode
	return append(append(line, '\n'), rest...)
}

// decode takes one step of a Scan or a GetMany, with its error. A missing key leaves header as it is.
func decode(entry sdk.Entry, err error, header any) ([]byte, error) {
	if err != nil || entry.Version == 0 {
		return nil, err
	}
	line, rest, _ := bytes.Cut(entry.Value, []byte("\n"))
	if err := json.Unmarshal(line, header); err != nil {
		return nil, fmt.Errorf("the stored record %q is damaged: %w", entry.Key, err)
	}
	return rest, nil
}

func getEach(ctx context.Context, prefix string, paths []string) iter.Seq2[sdk.Entry, error] {
	keys := make([]string, len(paths))
	for i, path := range paths {
		keys[i] = prefix + path
	}
	return sdk.GetMany(ctx, keys...)
}

// GetMany yields a Document for each path, in their order. It ends after the first error.
func GetMany(ctx context.Context, paths []string) iter.Seq2[Document, error] {
	return func(yield func(Document, error) bool) {
		for entry, err := range getEach(ctx, documentPrefix, paths) {
			d := Document{Path: strings.TrimPrefix(entry.Key, documentPrefix), version: entry.Version}
			d.File, err = decode(entry, err, &d)
			if !yield(d, err) || err != nil {
				return
			}
		}
	}
}

// Get returns the document under a path, which may not exist.
func Get(ctx context.Context, path string) (d Document, err error) {
	for d, err = range GetMany(ctx, []string{path}) {
		break
	}
	return d, err
}

// Change is the latest change of one document.
type Change struct {
	Path     string    `json:"path"`
	Sequence uint64    `json:"sequence"`
	Time     time.Time `json:"time"`
}

func changeKey(sequence uint64) string { return fmt.Sprintf("%s%016x", changePrefix, sequence) }

// Changes returns up to limit changes after a sequence number. A document that changes again moves to the end.
func Changes(ctx context.Context, after uint64, limit int) (changes []Change, err error) {
	for entry, err := range sdk.Scan(ctx, sdk.Range{Prefix: changePrefix, After: changeKey(after)}) {
		var change Change
		_, err = decode(entry, err, &change)
		changes = append(changes, change)
		if err != nil || len(changes) == limit {
			return changes, err
		}
	}
	return changes, nil
}

// Receipt records which files on disk are known to have held one revision of a document. A
// file is named by a digest of its absolute path.
type Receipt struct {
	Revision int `json:"revision"`
	// From is the first file that was imported with this text, if that is known.
	From string `json:"from,omitempty"`
	// Copies are the latest others that were imported with it, such as that file after its folder has moved.
	Copies []string `json:"copies,omitempty"`
	// Exports are the latest files that it was exported to. They are apart so that daily exports displace no import.
	Exports []string `json:"exports,omitempty"`
}

// Has reports whether the file is known to have held the revision.
func (r Receipt) Has(file string) bool {
	return r.From == file || slices.Contains(r.Copies, file) || slices.Contains(r.Exports, file)
}

// Receipts returns a Receipt for each path, which is zero if there is none.
func Receipts(ctx context.Context, paths []string) (map[string]Receipt, error) {
	receipts := map[string]Receipt{}
	for entry, err := range getEach(ctx, receiptPrefix, paths) {
		var r Receipt
		if _, err := decode(entry, err, &r); err != nil {
			return nil, err
		}
		receipts[entry.Key[len(receiptPrefix):]] = r
	}
	return receipts, nil
}

// earlier is a revision, as its difference from the next: it has the same first
// Prefix and last Suffix bytes, and its record's own between them. So a document that only
// grows costs no more than its size, however often it was appended to.
type earlier struct {
	Revision
	Prefix int `json:"prefix"`
	Suffix int `json:"suffix"`
}

// No path has a line end.
func revisionsOf(path string) string { return revisionPrefix + path + "\n" }

func revisionKey(path string, number int) string {
	return fmt.Sprintf("%s%016x", revisionsOf(path), number)
}

// before yields the records of the revisions below a number, the newest first.
func before(ctx context.Context, path string, number int) iter.Seq2[sdk.Entry, error] {
	return sdk.Scan(ctx, sdk.Range{Prefix: revisionsOf(path), After: revisionKey(path, number), Reverse: true})
}

// stored yields the revisions under the document's own path, the newest first. Each File is valid until the next.
func (d Document) stored(ctx context.Context) iter.Seq2[Document, error] {
	return func(yield func(Document, error) bool) {
		if d.Number == 0 || d.Purged || !yield(d, nil) {
			return
		}
		file, newer := slices.Clone(d.File), d.Revision
		for entry, err := range before(ctx, d.Path, d.Number) {
			var e earlier
			middle, err := decode(entry, err, &e)
			if err != nil {
				yield(d, err)
				return
			}
			if e.Number != newer.Number-1 && newer.Continues == 0 { // the rest was purged
				return
			}
			file, newer = slices.Replace(file, e.Prefix, len(file)-e.Suffix, middle...), e.Revision
			if !yield(Document{Path: d.Path, Revision: e.Revision, Modified: e.Time, File: file}, nil) {
				return
			}
		}
	}
}

// lineage is stored, but follows the document back through its moves. The numbers fall all the way.
func (d Document) lineage(ctx context.Context) iter.Seq2[Document, error] {
	return func(yield func(Document, error) bool) {
		for holder, last := d, d.Number; ; {
			var arrival Revision
			for r, err := range holder.stored(ctx) {
				if err == nil && r.Number > last {
					continue
				}
				if !yield(r, err) || err != nil {
					return
				}
				if arrival = r.Revision; arrival.Continues > 0 {
					break
				}
			}
			if last = arrival.Continues; last == 0 {
				return
			}
			var err error
			if holder, err = Get(ctx, arrival.MovedFrom); err != nil {
				yield(d, err)
				return
			}
		}
	}
}

// History returns up to limit revisions from one number down, and the number of the next, or zero.
func (d Document) History(ctx context.Context, from, limit int) (revisions []Revision, next int, err error) {
	if d.Number == 0 || d.Purged {
		return nil, 0, d.Missing()
	}
	revisions = []Revision{}
	for r, err := range d.lineage(ctx) {
		if err != nil || len(revisions) == limit {
			return revisions, r.Number, err
		}
		if r.Number <= from {
			revisions = append(revisions, r.Revision)
		}
	}
	return revisions, 0, nil
}

// At returns the document as one revision left it, under the path that it then had.
func (d Document) At(ctx context.Context, number int) (Document, error) {
	if d.Number == 0 || d.Purged {
		return d, d.Missing()
	}
	for r, err := range d.lineage(ctx) {
		if err != nil || r.Number == number {
			return r, err
		}
		if r.Number < number || number < 1 {
			break
		}
	}
	return d, sdk.Errorf(sdk.NotFound,
		"%s has no revision %d; its latest is %d. The action history of recall_maintain lists them.", d.Path, number,
		d.Number)
}

// The paths that have a meaning.
const (
	Profile = "profile.md"
	Root    = "recall"
	Docs    = "recall/docs"
	Inbox   = "recall/docs/inbox"
	Cards   = "recall/managed/cards"

	// lifecycle is where NexusDock keeps Evolution records, which are no documents.
	lifecycle    = "recall/managed/lifecycle"
	privateNotes = "private-notes"

	maxPath = 400
	maxName = 255
)

// Within reports whether path is folder, or lies below it. Everything lies below "".
func Within(path, folder string) bool {
	rest, ok := strings.CutPrefix(path, folder)
	return ok && (folder == "" || rest == "" || rest[0] == '/')
}

// IsDocument reports whether a name has the extension of a document.
func IsDocument(name string) bool {
	return slices.Contains([]string{".md", ".markdown", ".txt"}, strings.ToLower(path.Ext(name)))
}

// IsPlainText reports whether a name is that of a document that is not Markdown.
func IsPlainText(name string) bool { return strings.EqualFold(path.Ext(name), ".txt") }

// NamesPrivateNotes reports whether a folder's name is that of NexusDock's private notes, or of a copy of them.
func NamesPrivateNotes(name string) bool {
	return strings.Contains(strings.NewReplacer("_", "-", " ", "-").Replace(strings.ToLower(name)), privateNotes)
}

func badPath(path, why string) error {
	return sdk.Errorf("INVALID_PATH", "The path %.200q %s.", path, why)
}

// CleanPath returns the one spelling of a document's or a folder's path.
func CleanPath(typed string) (string, error) {
	// macOS writes é as two code points.
	clean := strings.TrimSuffix(strings.TrimPrefix(norm.NFC.String(strings.TrimSpace(typed)), "./"), "/")
	segments := strings.Split(clean, "/")
	switch {
	case len(clean) > maxPath || slices.ContainsFunc(segments, func(s string) bool { return len(s) > maxName }):
		return "", badPath(typed, "is longer than 400 bytes, or has a name longer than 255")
	case !utf8.ValidString(clean) || strings.ContainsFunc(clean, func(r rune) bool {
		return unicode.IsControl(r) || r == '\\'
	}):
		return "", badPath(typed, "has a backslash, a control character or bytes that are not UTF-8; part folders by /")
	case Within(strings.ToLower(clean), privateNotes):
		return "", badPath(typed, "is that of a private note; use private_note_manage")
	case clean != Profile && !Within(clean, Root):
		return "", badPath(typed, "must be profile.md, or start with recall/, as in recall/docs/inbox/idea.md")
	case slices.ContainsFunc(segments, func(s string) bool { return s == "" || s[0] == '.' }):
		return "", badPath(typed, "has a part that is empty or starts with a dot")
	case slices.ContainsFunc(segments[:len(segments)-1], IsDocument):
		return "", badPath(typed, "has a folder with the extension of a document")
	case Within(clean, lifecycle):
		return "", badPath(typed, "is reserved")
	}
	return clean, nil
}

// DocumentPath is CleanPath, for a document.
func DocumentPath(typed string) (string, error) {
	clean, err := CleanPath(typed)
	if err == nil && !IsDocument(clean) {
		return "", badPath(typed, "must end in .md, .markdown or .txt")
	}
	return clean, err
}

// FilePath is CleanPath, for a document or an attachment.
func FilePath(typed string) (string, error) {
	clean, err := CleanPath(typed)
	if err == nil && (clean == Root || Within(Inbox, clean) || Within(Cards, clean)) {
		return "", badPath(typed, "is that of one of Recall's own folders")
	}
	return clean, err
}

// Prefix is CleanPath, and "" for everything.
func Prefix(typed string) (string, error) {
	if slices.Contains([]string{"", ".", "./", "/"}, strings.TrimSpace(typed)) {
		return "", nil
	}
	return CleanPath(typed)
}
