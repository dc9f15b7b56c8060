package library

import (
	"bytes"
	"cmp"
	"context"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"golang.org/x/sync/semaphore"

	"github.com/nexusd/nexusd/plugins/recall/internal/markdown"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/protocol"
	"github.com/nexusd/nexusd/sdk/secrets"
	"github.com/nexusd/nexusd/sdk/wakeup"
)

// A document takes four operations of a batch, one more with a receipt, and twice its size.
const (
	batchDocuments  = 60
	batchOperations = 240
	batchBytes      = 4 << 20
)

// Draft is a document's next revision.
type Draft struct {
	// Action names it in the history.
	Action string
	File   []byte
	// Modified is zero for now.
	Modified time.Time
	// Deletion, if set, deletes the document. File is then not used.
	Deletion time.Time
	// Receipt, if set, is stored in the same step, even if File is what the document holds already.
	Receipt *Receipt
	// Checked says that File has passed Check already, or is what the document holds.
	Checked bool

	purge              bool
	movedTo, movedFrom string
	// continues is the revision under movedFrom that came before. The new one's number is above it.
	continues int
}

// Check refuses a file that may not be stored.
func Check(path string, file []byte) error {
	if len(file) > MaxSize {
		return TooLarge(len(file))
	}
	text := markdown.Decode(file)
	// Behind a UTF-8 mark, the decoder would replace bad bytes.
	if !utf8.ValidString(text) || strings.Contains(text, "\x00") ||
		bytes.HasPrefix(file, []byte("\ufeff")) && !utf8.Valid(file) {
		return sdk.Errorf("NOT_TEXT", "It is not UTF-8 text, or holds a NUL. Save it as UTF-8.")
	}
	if len(text) > MaxSize {
		return TooLarge(len(text))
	}
	return cmp.Or(checkCredentials(text), checkCredentials(path))
}

const credentialRefused = "CREDENTIAL_REFUSED" //nolint:gosec // an error code

// checkCredentials refuses text that holds a credential, without repeating it.
func checkCredentials(text string) error {
	kind, at := secrets.Find(text)
	if kind == "" {
		return nil
	}
	return sdk.Errorf(credentialRefused,
		"The document would hold what looks like %s, starting %q in its line %d, so nothing was written: "+
			"every model can read Recall. Keep it in a private note with private_note_manage, and name that note here.",
		kind, text[at:at+3], 1+strings.Count(text[:at], "\n"))
}

// TooLarge is the error for a document of this size.
func TooLarge(size int) error {
	return sdk.Errorf(sdk.TooLarge,
		"It would have %d bytes, and a document may have %d (1 MiB). Nothing was written; split it.", size, MaxSize)
}

// Writer changes documents. Version conditions keep its writes correct; the lock only avoids
// retries within this process.
type Writer struct {
	lock *semaphore.Weighted
	// Written gets a signal after each write.
	Written wakeup.Signal
}

// NewWriter returns a Writer.
func NewWriter() *Writer { return &Writer{semaphore.NewWeighted(1), wakeup.New()} }

// Editor returns the next revision of a document, or nil to leave it alone. It may
// be asked more than once; then its last answer counts.
type Editor func(current Document) (*Draft, error)

// Edit changes one document atomically, and returns it as it then is.
func (w *Writer) Edit(ctx context.Context, path string, edit Editor) (edited Document, err error) {
	err = w.EditAll(ctx, []string{path}, edit, func(d Document, _ bool) { edited = d })
	return edited, err
}

// EditAll changes distinct documents, each atomically, and calls done for each once it is on disk.
func (w *Writer) EditAll(ctx context.Context, paths []string, edit Editor, done func(d Document, changed bool)) error {
	return w.editInGroups(ctx, paths, 1, edit, done)
}

// editInGroups changes each run of so many paths atomically. group must divide batchDocuments.
func (w *Writer) editInGroups(
	ctx context.Context, paths []string, group int, edit Editor, done func(d Document, changed bool),
) error {
	for len(paths) > 0 {
		b, err := w.commit(ctx, paths[:min(len(paths), batchDocuments)], group, edit)
		if err != nil {
			return err
		}
		for _, d := range b.documents {
			done(d, d.Sequence > b.start)
		}
		paths = paths[len(b.documents):]
	}
	return nil
}

type batch struct {
	// start is the sequence number before the batch, and sequence that of its last change.
	start, sequence uint64
	ops             []sdk.Op
	size            int
	documents       []Document
}

// commit writes as many of the first paths as fit one batch.
func (w *Writer) commit(ctx context.Context, paths []string, group int, edit Editor) (b *batch, err error) {
	if err := w.lock.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer w.lock.Release(1)
	_, err = sdk.Update(ctx, func() ([]sdk.Op, error) {
		sequence, version, err := sdk.GetJSON[uint64](ctx, sequenceKey)
		if err != nil {
			return nil, err
		}
		b = &batch{start: sequence, sequence: sequence}
		if err := b.fill(ctx, paths, group, edit); err != nil || len(b.ops) == 0 {
			return nil, err
		}
		return append(b.ops, sdk.PutJSON(sequenceKey, b.sequence).IfVersion(version)), nil
	})
	if b != nil && len(b.ops) > 0 { // after an error too, since the write may have happened
		w.Written.Notify()
	}
	return b, err
}

func (b *batch) fill(ctx context.Context, paths []string, group int, edit Editor) error {
	for d, err := range GetMany(ctx, paths) {
		if d.Sequence > b.start { // another process has written since the counter was read
			return sdk.ErrRetry
		}
		var draft *Draft
		if err == nil {
			draft, err = edit(d)
		}
		// What moves was accepted once, and a rule may have become stricter since.
		if err == nil && draft != nil && draft.Deletion.IsZero() && draft.movedFrom == "" && !draft.Checked {
			err = Check(d.Path, draft.File)
		}
		if err == nil && draft != nil && draft.movedFrom != "" {
			err = checkCredentials(d.Path)
		}
		if err != nil {
			return err
		}
		if draft != nil && (!draft.Deletion.IsZero() || !d.Exists() || !bytes.Equal(draft.File, d.File)) {
			d = b.add(byOf(ctx), d, draft)
		}
		if draft != nil && draft.Receipt != nil {
			b.ops = append(b.ops, sdk.Put(receiptPrefix+d.Path, encode(draft.Receipt, nil)))
		}
		b.documents = append(b.documents, d)
		b.size += len(d.File)
		if (b.size > batchBytes || len(b.ops) >= batchOperations) && len(b.documents)%group == 0 {
			break
		}
	}
	return nil
}

func (b *batch) add(by By, old Document, draft *Draft) Document {
	b.sequence++
	now := time.Now().UTC()
	next := Document{
		Path: old.Path, Modified: cmp.Or(draft.Modified.UTC(), now), Sequence: b.sequence, Deletion: draft.Deletion,
		Purged: draft.purge, File: draft.File,
	}
	deleted := !draft.Deletion.IsZero()
	if deleted && !next.Purged && draft.movedFrom == "" {
		next.File, next.Modified = old.File, old.Modified
	}
	next.Revision = Revision{
		max(old.Number, draft.continues) + 1, draft.Action, by, now, len(next.File), deleted,
		draft.movedTo, draft.movedFrom, draft.continues,
	}
	if !IsDocument(next.Path) {
		next.Size = Blob(next.File).Size()
	}
	b.ops = append(b.ops,
		sdk.Put(documentPrefix+old.Path, encode(next, next.File)).IfVersion(old.version),
		sdk.Put(changeKey(next.Sequence), encode(Change{old.Path, next.Sequence, now}, nil)))
	if old.Number > 0 {
		b.ops = append(b.ops, sdk.Delete(changeKey(old.Sequence)))
		b.size += len(old.File)
	}
	if old.Number > 0 && !old.Purged && !next.Purged {
		b.ops = append(b.ops, sdk.Put(revisionKey(old.Path, old.Number), encodeEarlier(old, next.File)))
	}
	return next
}

// AlreadyExists is the code of ExistsError.
const AlreadyExists = "ALREADY_EXISTS"

// ExistsError is the error for a path that has a document.
func ExistsError(path, advice string) error {
	return sdk.Errorf(AlreadyExists, "%s already exists, so nothing was written. %s", path, advice)
}

func encodeEarlier(old Document, next []byte) []byte {
	prefix, suffix := CommonEnds(old.File, next)
	return encode(earlier{old.Revision, prefix, suffix}, old.File[prefix:len(old.File)-suffix])
}

// CommonEnds counts the first and the last elements that a and b share. The two do not overlap.
func CommonEnds[T comparable](a, b []T) (prefix, suffix int) {
	shortest := min(len(a), len(b))
	for prefix < shortest && a[prefix] == b[prefix] {
		prefix++
	}
	for prefix+suffix < shortest && a[len(a)-1-suffix] == b[len(b)-1-suffix] {
		suffix++
	}
	return prefix, suffix
}

// Purge erases a document's earlier revisions for good, and a deleted document altogether.
func (w *Writer) Purge(ctx context.Context, d Document) (revisions int, err error) {
	return w.purgeBelow(ctx, d, d.Number)
}

// purgeBelow erases the revisions below a number, and that one too if it is a deletion and the latest.
func (w *Writer) purgeBelow(ctx context.Context, d Document, number int) (revisions int, err error) {
	// The oldest go first, so that what an interruption leaves can still be read.
	for r, err := range d.stored(ctx) {
		if err == nil && r.Continues > 0 && r.Number <= number {
			var erased int
			erased, err = w.purgeSource(ctx, r.Revision)
			revisions += erased
		}
		if err != nil {
			return 0, err
		}
	}
	// An earlier revision that marks a move still has the text.
	end := revisionKey(d.Path, min(number+1, d.Number))
	var ops []sdk.Op
	for entry, err := range sdk.Scan(ctx, sdk.Range{Prefix: revisionsOf(d.Path), KeysOnly: true}) {
		if err != nil {
			return 0, err
		}
		if entry.Key < end {
			ops = append(ops, sdk.Delete(entry.Key))
		}
	}
	if err := applyAll(ctx, ops); err != nil {
		return 0, err
	}
	revisions += len(ops)
	if !d.Deleted || d.Purged || number < d.Number {
		return revisions, nil
	}
	// A stub stays, so that the indexes learn of it and revision numbers are not used again.
	_, err = w.Edit(ctx, d.Path, func(current Document) (*Draft, error) {
		if current.Number != d.Number {
			return nil, nil
		}
		return &Draft{Action: "purge", Deletion: d.Deletion, purge: true}, nil
	})
	return revisions + 1, err
}

// purgeSource erases what a document had under its old path, up to the revision with which it left.
func (w *Writer) purgeSource(ctx context.Context, arrival Revision) (revisions int, err error) {
	source, err := Get(ctx, arrival.MovedFrom)
	if err != nil {
		return 0, err
	}
	return w.purgeBelow(ctx, source, arrival.Continues+1)
}

// applyAll takes as many batches as the operations need.
func applyAll(ctx context.Context, ops []sdk.Op) error {
	for part := range slices.Chunk(ops, protocol.MaxOperations) {
		if _, err := sdk.Apply(ctx, part...); err != nil {
			return err
		}
	}
	return nil
}
