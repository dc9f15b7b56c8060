package notes

import (
	"cmp"
	"context"
	"encoding/json"
	"sync"
	"sync/atomic"

	"filippo.io/age"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/textutil"
	"github.com/nexusd/nexusd/sdk/wakeup"
)

// vault holds the rules of one user's notes. The tool and the routes only translate.
type vault struct {
	identityFile atomic.Pointer[string]
	// keyChanged wakes watchKey.
	keyChanged wakeup.Signal

	// mu is held to replace the index, and through a change. Other processes are held off by the head.
	mu     sync.Mutex
	cached atomic.Pointer[index]
}

func newVault() *vault {
	v := &vault{keyChanged: wakeup.New()}
	v.identityFile.Store(new(""))
	return v
}

// externalKeys reads the file each time, so that taking it away locks the notes at once.
func (v *vault) externalKeys() ([]key, error) {
	path := *v.identityFile.Load()
	if path == "" {
		return nil, nil
	}
	keys, err := readIdentityFile(path)
	if err != nil {
		v.cached.Store(nil)
	}
	return keys, err
}

// open returns the current index, if every note can be decrypted. It writes nothing.
func (v *vault) open(ctx context.Context) (*index, error) {
	head, errHead := getOptional(ctx, headKey)
	external, errKeys := v.externalKeys()
	if err := cmp.Or(errHead, errKeys); err != nil {
		return nil, err
	}
	if x := v.cached.Load(); x.isCurrent(head.Version, external) && x.missingKey == "" {
		return x, nil
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.refresh(ctx)
}

// refresh is open for a caller that holds mu. A scan is not a snapshot, so it reloads until the head stops changing.
func (v *vault) refresh(ctx context.Context) (*index, error) {
	external, err := v.externalKeys()
	if err != nil {
		return nil, err
	}
	for {
		head, err := getOptional(ctx, headKey)
		if err != nil {
			return nil, err
		}
		x := v.cached.Load()
		if x.isCurrent(head.Version, external) {
			if x.missingKey == "" {
				return x, nil
			}
			return nil, sdk.Errorf(codeIdentityInvalid,
				"Notes are encrypted to the key whose public half starts with %.*s, which the broker does not have. "+
					"No note was changed. The notes plugin's identity_file must name a file that holds it.",
				labelLength, x.missingKey)
		}
		if x, err = loadIndex(ctx, head.Version, external, x); err != nil {
			return nil, err
		}
		v.cached.Store(x)
		if len(external) > 0 {
			v.keyChanged.Notify() // the file may have come back, or got a new first key
		}
	}
}

// change is one atomic write. Without operations it does nothing.
type change struct {
	ops     []sdk.Op
	written []*note
	deleted *note
	// altersKey says that ops make or remove the stored key.
	altersKey bool
}

// write adds the operations that store a note and its document, encrypted to k.
func (c *change) write(id string, k key, m metadata, document []byte) error {
	encoded, errEncode := json.Marshal(m)
	sealedMetadata, errMetadata := k.encrypt(encoded)
	sealedDocument, errDocument := k.encrypt(document)
	c.written = append(c.written, newNote(id, k, m))
	c.ops = append(c.ops,
		sdk.Put(metadataKey(id), append([]byte(k.label()+"\n"), sealedMetadata...)),
		sdk.Put(documentKey(id), sealedDocument))
	return cmp.Or(errEncode, errMetadata, errDocument)
}

// update applies what decide returns. If another process has written meanwhile, it decides again.
func (v *vault) update(ctx context.Context, decide func(*index) (change, error)) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	var x *index
	var c change
	version, err := sdk.Update(ctx, func() (_ []sdk.Op, err error) {
		if x, err = v.refresh(ctx); err != nil {
			return nil, err
		}
		if c, err = decide(x); sdk.Code(err) == sdk.Conflict { // a note has changed since x was loaded
			return nil, sdk.ErrRetry
		}
		if err != nil || len(c.ops) == 0 {
			return nil, err
		}
		return append(c.ops, sdk.Put(headKey, nil).IfVersion(x.headVersion)), nil
	})
	if version != 0 && !c.altersKey { // after a change of key, the next use loads the index again
		v.cached.Store(x.after(c, version))
	}
	return err
}

// writingKey returns the key for new writes. If there is none it makes one, which c
// then stores. That is safe, since an index without keys exists only without notes.
func (x *index) writingKey(c *change) (key, error) {
	if keys := x.keys(); len(keys) > 0 {
		return keys[0], nil
	}
	identity, err := age.GenerateX25519Identity()
	if err != nil {
		return key{}, err
	}
	c.ops = append(c.ops, sdk.PutSealed(identityKey, []byte(identity.String())).IfVersion(0))
	c.altersKey = true
	return parseKeys(identity.String())[0], nil // age reads what it wrote
}

// ensureKey returns the key for new writes, and whether it had to make it.
func (v *vault) ensureKey(ctx context.Context) (k key, created bool, err error) {
	err = v.update(ctx, func(x *index) (c change, err error) {
		k, err = x.writingKey(&c)
		created = c.altersKey
		return c, err
	})
	return k, created, err
}

// fetch returns the note at path with its document. The caller audits that.
func (v *vault) fetch(ctx context.Context, path string) (*note, []byte, error) {
	for {
		x, err := v.open(ctx)
		if err != nil {
			return nil, nil, err
		}
		n, err := x.find(path)
		if err != nil {
			return nil, nil, err
		}
		if document, err := n.document(ctx); sdk.Code(err) != sdk.Conflict {
			return n, document, err
		}
	}
}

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
	stamp          uint64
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
	e := envelopeOf(ctx, "read")
	truncated := len(content) < len(document)
	return noteContent{e, n.reference(), content, truncated, len(document), n.ContainsSecret, n.stamp()}, nil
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
func (v *vault) write(ctx context.Context, in input) (w writeReceipt, err error) {
	if !in.Confirmed {
		return w, errUnconfirmed("write")
	}
	d, err := in.draft()
	if err != nil {
		return w, err
	}
	err = v.update(ctx, func(x *index) (c change, err error) {
		d := d
		if d.title != "" {
			d.path = d.freePath(x, in.Overwrite)
		}
		if old := x.byPath[d.path]; in.seen != 0 && (old == nil || old.stamp() != in.seen) {
			return c, sdk.Errorf(codeChanged, "The note has changed since you opened it, so nothing was saved.")
		}
		id, previous, err := resolveTarget(ctx, x, d.path, in.Overwrite)
		if err != nil {
			return c, err
		}
		m, document, err := d.compose(previous)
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
		w = writeReceipt{envelopeOf(ctx, "write"), c.written[0].reference(), true, true, k.algorithm}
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

// NexusDock keeps two copies of a note, in a Git repository. Prompts written for it check
// the flags of deleteResult and report, which here hold by construction.
type deleteResult struct {
	envelope
	reference
	NoPlaintextLeft bool `json:"deleted_plaintext"`
	Deleted         bool `json:"deleted_encrypted"`
}

func (v *vault) delete(ctx context.Context, path string, confirmed bool) (deleted deleteResult, err error) {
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
		deleted = deleteResult{envelopeOf(ctx, "delete"), n.reference(), true, true}
		ops := []sdk.Op{sdk.Delete(metadataKey(n.id)), sdk.Delete(documentKey(n.id))}
		return change{ops: ops, deleted: n}, sdk.Audit(ctx, "delete", n.id)
	})
	return deleted, err
}
