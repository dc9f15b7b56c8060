package library

import (
	"context"
	"fmt"
	"iter"
	"slices"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// earlier is a revision, as its difference from the next: it has the same first
// Prefix and last Suffix bytes, and middle between them. So a document that only
// grows costs no more than its size, however often it was appended to.
type earlier struct {
	Revision
	Prefix int `json:"prefix"`
	Suffix int `json:"suffix"`

	middle []byte
}

// No path has a line end.
func revisionsOf(path string) string { return revisionPrefix + path + "\n" }

func revisionKey(path string, number int) string {
	return fmt.Sprintf("%s%016x", revisionsOf(path), number)
}

func encodeEarlier(old Document, next []byte) []byte {
	prefix, suffix := CommonEnds(old.File, next)
	return encode(earlier{old.Revision, prefix, suffix, nil}, old.File[prefix:len(old.File)-suffix])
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

// before yields the revisions below a number, the newest first.
func before(ctx context.Context, path string, number int) iter.Seq2[earlier, error] {
	return decoded(sdk.Scan(ctx, sdk.Range{Prefix: revisionsOf(path), After: revisionKey(path, number), Reverse: true}),
		func(entry sdk.Entry) (e earlier, err error) {
			e.middle, err = decode(entry, &e)
			return e, err
		})
}

// History returns up to limit revisions from one number down, and the number of the next, or zero.
func (d Document) History(ctx context.Context, from, limit int) (revisions []Revision, next int, err error) {
	if d.Number == 0 || d.Purged {
		return nil, 0, d.Missing()
	}
	revisions = []Revision{}
	if from >= d.Number {
		revisions = append(revisions, d.Revision)
	}
	for e, err := range before(ctx, d.Path, min(from, d.Number-1)+1) {
		if err != nil || len(revisions) == limit {
			return revisions, e.Number, err
		}
		revisions = append(revisions, e.Revision)
	}
	return revisions, 0, nil
}

// At returns the document as one revision left it.
func (d Document) At(ctx context.Context, number int) (Document, error) {
	if d.Number == 0 || d.Purged {
		return d, d.Missing()
	}
	if number == d.Number {
		return d, nil
	}
	if 0 < number && number < d.Number {
		file := slices.Clone(d.File)
		next := d.Number
		for e, err := range before(ctx, d.Path, d.Number) {
			if err != nil {
				return d, err
			}
			next--
			if e.Number != next { // the rest was purged
				break
			}
			file = slices.Replace(file, e.Prefix, len(file)-e.Suffix, e.middle...)
			if e.Number == number {
				return Document{Path: d.Path, Revision: e.Revision, Modified: e.Time, File: file}, nil
			}
		}
	}
	return d, sdk.Errorf(sdk.NotFound,
		"%s has no revision %d; its latest is %d. The action history of recall_maintain lists them.", d.Path, number,
		d.Number)
}

// Purge erases a document's earlier revisions for good, and a deleted document altogether.
func (w *Writer) Purge(ctx context.Context, d Document) (revisions int, err error) {
	var ops []sdk.Op
	// The oldest go first, so that what an interruption leaves can still be read.
	for entry, err := range sdk.Scan(ctx, sdk.Range{Prefix: revisionsOf(d.Path), KeysOnly: true}) {
		if err != nil {
			return 0, err
		}
		if entry.Key < revisionKey(d.Path, d.Number) {
			ops = append(ops, sdk.Delete(entry.Key))
		}
	}
	for part := range slices.Chunk(ops, protocol.MaxOperations) {
		if _, err := sdk.Apply(ctx, part...); err != nil {
			return 0, err
		}
	}
	if !d.Deleted || d.Purged {
		return len(ops), nil
	}
	// A stub stays, so that the indexes learn of it and revision numbers are not used again.
	_, err = w.Edit(ctx, d.Path, func(current Document) (*Draft, error) {
		if current.Number != d.Number {
			return nil, nil
		}
		return &Draft{Action: "purge", Deletion: d.Deletion, purge: true}, nil
	})
	return len(ops) + 1, err
}
