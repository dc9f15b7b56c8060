package notes

import (
	"cmp"
	"context"
	"encoding/json"
	"path/filepath"
	"sync"
	"sync/atomic"

	"filippo.io/age"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/wakeup"
)

// vault holds the rules. The tool and the routes only translate.
type vault struct {
	identityFile atomic.Pointer[string]
	started      atomic.Bool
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

// configure refuses a file that cannot be used, except at the start: a plugin that
// did not start could not say what is wrong, nor be given a better setting.
func (v *vault) configure(s settings) error {
	if s.IdentityFile != "" && v.started.Load() {
		if !filepath.IsAbs(s.IdentityFile) {
			return sdk.Invalidf("identity_file must be an absolute path on the broker's host.")
		}
		if _, err := readIdentityFile(s.IdentityFile); err != nil {
			return err
		}
	}
	v.identityFile.Store(&s.IdentityFile)
	v.keyChanged.Notify()
	return nil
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
					"No note was changed. The owner must set the notes plugin's identity_file to a file that holds it.",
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
