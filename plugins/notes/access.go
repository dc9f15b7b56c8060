package notes

import (
	"context"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/textutil"
)

const (
	maxNotes         = 20_000
	defaultReadBytes = 256_000
)

// reference names a note in a result.
type reference struct {
	ID   string `json:"id"`
	Path string `json:"path"`
	// EncryptedPath is the storage key of its age file.
	EncryptedPath string `json:"encrypted_path"`
}

func (n *note) reference() reference { return reference{n.id, n.Path, documentKey(n.id)} }

type noteContent struct {
	envelope
	reference
	Content        string `json:"content"`
	Truncated      bool   `json:"truncated"`
	SizeBytes      int    `json:"size_bytes"`
	ContainsSecret bool   `json:"contains_secret"`
	version        uint64
}

// read audits the access before it returns the note.
func (v *vault) read(ctx context.Context, path string, maxBytes int) (noteContent, error) {
	path, err := cleanPath(path)
	if err != nil {
		return noteContent{}, err
	}
	n, document, err := v.fetch(ctx, path)
	if err != nil {
		return noteContent{}, err
	}
	if err := sdk.Audit(ctx, "read", n.id); err != nil {
		return noteContent{}, err
	}
	switch {
	case maxBytes <= 0 || maxBytes > maxBody:
		maxBytes = defaultReadBytes
	case maxBytes == maxBody: // or front matter would push the end of the largest note out of reach
		maxBytes = len(document)
	}
	content := textutil.Truncate(string(document), maxBytes)
	truncated := len(content) < len(document)
	return noteContent{envelope{}, n.reference(), content, truncated, len(document), n.ContainsSecret, n.version}, nil
}

type writeReceipt struct {
	envelope
	reference
	Written   bool   `json:"written"`
	Encrypted bool   `json:"encrypted"`
	Algorithm string `json:"algorithm"`
}

func errUnconfirmed(action string) error {
	return sdk.Errorf(codeUnconfirmed,
		"To %s a private note, pass confirmed: true, once the user has asked for it. Nothing was changed.", action)
}

// write, like delete, audits first: a crash may leave a record without its change, but never the reverse.
func (v *vault) write(ctx context.Context, d draft) (w writeReceipt, err error) {
	if !d.Confirmed {
		return w, errUnconfirmed("write")
	}
	s, err := d.read()
	if err != nil {
		return w, err
	}
	err = v.update(ctx, func(x *index) (c change, err error) {
		if old := x.byPath[s.path]; d.seen != 0 && (old == nil || old.version != d.seen) {
			return c, sdk.Errorf(codeChanged, "The note has changed since you opened it, so nothing was saved.")
		}
		id, previous, err := resolveTarget(ctx, x, s.path, d.Overwrite)
		if err != nil {
			return c, err
		}
		m, document, err := s.compose(previous)
		if err != nil {
			return c, err
		}
		k, err := x.writingKey(&c)
		if err != nil {
			return c, err
		}
		if err := c.write(id, k, m, document); err != nil {
			return c, err
		}
		w = writeReceipt{reference: c.written[0].reference(), Written: true, Encrypted: true, Algorithm: k.algorithm}
		return c, sdk.Audit(ctx, "write", id)
	})
	return w, err
}

// resolveTarget returns the id for a note at path, and the document that it would replace.
func resolveTarget(ctx context.Context, x *index, path string, overwrite bool) (id string, previous []byte, err error) {
	switch old := x.byPath[path]; {
	case old == nil && len(x.byPath) >= maxNotes:
		return "", nil, sdk.Errorf(sdk.QuotaExceeded,
			"There are %d private notes, which is the limit. Delete some first.", maxNotes)
	case old == nil:
		return newID(), nil, nil
	case !overwrite:
		return "", nil, sdk.Errorf(codeExists,
			"That path already has a note, %s. Pass overwrite: true to replace it, or choose another path or title.",
			old.id)
	default:
		previous, err = old.document(ctx)
		return old.id, previous, err
	}
}

func (v *vault) delete(ctx context.Context, path string, confirmed bool) (deleted reference, err error) {
	if !confirmed {
		return deleted, errUnconfirmed("delete")
	}
	if path, err = cleanPath(path); err != nil {
		return deleted, err
	}
	err = v.update(ctx, func(x *index) (change, error) {
		n, err := x.find(path)
		if err != nil {
			return change{}, err
		}
		deleted = n.reference()
		ops := []sdk.Op{sdk.Delete(metadataKey(n.id)), sdk.Delete(documentKey(n.id))}
		return change{ops: ops, deleted: n}, sdk.Audit(ctx, "delete", n.id)
	})
	return deleted, err
}
