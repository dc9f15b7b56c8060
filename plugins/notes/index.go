package notes

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/binary"
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nexusd/nexusd/sdk"
)

// index is the decrypted metadata of all notes as of one head. It lives in memory only, and never changes.
type index struct {
	headVersion uint64
	// external are the keys in identity_file. stored is the plugin's own, if it has one.
	external []key
	stored   *key
	byPath   map[string]*note
	// missingKey is the label of an unavailable key that some note needs.
	missingKey string
	// sorted returns the notes by path. Do not change the slice.
	sorted func() []*note
}

// loadIndex decrypts only what has changed since old, which may be nil.
func loadIndex(ctx context.Context, headVersion uint64, external []key, old *index) (*index, error) {
	stored, _, err := loadStoredKey(ctx)
	if err != nil {
		return nil, err
	}
	x := &index{headVersion: headVersion, external: external, stored: stored, byPath: map[string]*note{}}
	x.sorted = sync.OnceValue(x.sort)
	keys := x.keys()
	known := map[string]*note{}
	if old != nil {
		for _, n := range old.byPath {
			known[n.id] = n
		}
	}
	for entry, err := range sdk.Scan(ctx, sdk.Range{Prefix: metadataPrefix}) {
		if err != nil {
			return nil, err
		}
		id := strings.TrimPrefix(entry.Key, metadataPrefix)
		firstLine, sealed, _ := bytes.Cut(entry.Value, []byte("\n"))
		label := string(firstLine)
		if label != "" && label == x.missingKey {
			continue
		}
		k, err := keyOf(ctx, id, label, keys)
		if err != nil {
			return nil, err
		}
		if k == nil {
			x.missingKey = cmp.Or(label, "age1") // an emptied record must lock too, or a new key would be made
			continue
		}
		n := known[id]
		if n == nil || n.version != entry.Version {
			n = unsealNote(ctx, id, *k, sealed)
			n.version = entry.Version
		}
		x.byPath[n.Path] = n
	}
	return x, nil
}

// keyOf returns nil if a note's key is unavailable. That locks all notes, so a damaged label
// must not be mistaken for a missing key.
func keyOf(ctx context.Context, id, label string, keys []key) (*key, error) {
	if at := slices.IndexFunc(keys, func(k key) bool { return k.label() == label }); at >= 0 {
		return &keys[at], nil
	}
	document, err := getOptional(ctx, documentKey(id))
	if err != nil {
		return nil, err
	}
	for _, k := range keys {
		if _, err := k.decrypt(document.Value); err == nil {
			return &k, nil
		}
	}
	if len(keys) == 0 || labelPattern.MatchString(label) {
		return nil, nil
	}
	return &keys[len(keys)-1], nil // nothing of it can be read, but it can be deleted
}

// loadStoredKey returns nil if the plugin has no key of its own.
func loadStoredKey(ctx context.Context) (k *key, secret string, err error) {
	entry, err := getOptional(ctx, identityKey)
	if err != nil || entry.Version == 0 {
		return nil, "", err
	}
	keys := parseKeys(string(entry.Value))
	if keys == nil {
		return nil, "", sdk.Errorf(codeIdentityInvalid,
			"The notes' stored key is damaged. Restore the broker's data from a backup.")
	}
	return &keys[0], string(entry.Value), nil
}

// keys returns the available keys. New notes are encrypted to the first.
func (x *index) keys() []key {
	if x.stored == nil {
		return x.external
	}
	return append(slices.Clone(x.external), *x.stored)
}

// isCurrent takes the keys that identity_file holds now.
func (x *index) isCurrent(headVersion uint64, external []key) bool {
	return x != nil && x.headVersion == headVersion && slices.EqualFunc(x.external, external, func(a, b key) bool {
		return a.public == b.public
	})
}

// after returns the index as it is once c has been applied, at version.
func (x *index) after(c change, version uint64) *index {
	next := *x
	next.headVersion, next.sorted = version, sync.OnceValue((&next).sort)
	next.byPath = maps.Clone(x.byPath)
	for _, n := range c.written {
		n.version = version
		next.byPath[n.Path] = n
	}
	if c.deleted != nil {
		delete(next.byPath, c.deleted.Path)
	}
	return &next
}

func (x *index) find(path string) (*note, error) {
	if n := x.byPath[path]; n != nil {
		return n, nil
	}
	return nil, sdk.Errorf(codeNotFound,
		"There is no private note at that path. Search for it, or list them with the action status.")
}

func (x *index) sort() []*note {
	return slices.SortedFunc(maps.Values(x.byPath), func(a, b *note) int { return strings.Compare(a.Path, b.Path) })
}

// underOldKeys returns the notes that are not encrypted to the first key.
func (x *index) underOldKeys() (notes []*note) {
	keys := x.keys()
	for _, n := range x.byPath {
		if n.key.public != keys[0].public {
			notes = append(notes, n)
		}
	}
	return notes
}

// hasUnusedStoredKey reports whether the data directory still has a key, although one is supplied by identity_file.
func (x *index) hasUnusedStoredKey() bool { return x.stored != nil && len(x.external) > 0 }

const (
	// headKey is written by every change, on condition that it is as it was read. So
	// changes happen one at a time, and its version says whether an index is current.
	headKey = "head"
	// identityKey holds the key that the plugin made, sealed.
	identityKey    = "identity"
	metadataPrefix = "metadata/"
	documentPrefix = "encrypted/"

	damagedFolder = pathRoot + "damaged/"
)

func metadataKey(id string) string { return metadataPrefix + id }

func documentKey(id string) string { return documentPrefix + id }

// newID is random, so it reveals nothing and survives a change of key.
func newID() string { return "note_" + strings.ToLower(rand.Text()[:16]) }

// metadata is all that searching and listing see of a note.
type metadata struct {
	Path           string    `json:"path"`
	Title          string    `json:"title,omitempty"`
	Summary        string    `json:"summary,omitempty"`
	Tags           []string  `json:"tags,omitempty"`
	UpdatedAt      time.Time `json:"updated_at"`
	ContainsSecret bool      `json:"contains_secret"`
}

// note is a stored note, less its document. Once in an index it never changes.
type note struct {
	metadata
	id string
	// key is the one that it is encrypted to.
	key key
	// version is that of both its records, which are always written together.
	version    uint64
	searchable searchable
	// damaged means that the metadata could not be read, and is a placeholder.
	damaged bool
}

func newNote(id string, k key, m metadata) *note {
	return &note{metadata: m, id: id, key: k, searchable: searchableOf(m)}
}

// stamp stands for the version in a form. The version itself counts the writes of all users.
func (n *note) stamp() uint64 {
	if n.version == 0 {
		return 0
	}
	digest := n.key.receiptSecret().digest("version", binary.BigEndian.AppendUint64(nil, n.version))
	return binary.BigEndian.Uint64(digest) | 1
}

// unsealNote gives a note with damaged metadata a path, at which its text can still be read, exported or deleted.
func unsealNote(ctx context.Context, id string, k key, sealed []byte) *note {
	var m metadata
	if encoded, err := k.decrypt(sealed); err == nil && json.Unmarshal(encoded, &m) == nil {
		return newNote(id, k, m)
	}
	sdk.Log(ctx).Warn("a note's metadata is damaged, so it is listed in the folder "+damagedFolder, "id", id)
	n := newNote(id, k, metadata{Path: damagedFolder + id + pathExtension, Title: "Damaged note", ContainsSecret: true})
	n.damaged = true
	return n
}

// document fails with Conflict if the note has changed since it was indexed.
func (n *note) document(ctx context.Context) ([]byte, error) {
	entry, err := getOptional(ctx, documentKey(n.id))
	if err != nil {
		return nil, err
	}
	if entry.Version != n.version {
		current, err := getOptional(ctx, metadataKey(n.id))
		if err != nil || current.Version != n.version {
			return nil, cmp.Or(err, sdk.Errorf(sdk.Conflict, "%s has just changed.", n.id))
		}
	}
	if entry.Version == 0 {
		return nil, sdk.Errorf(codeBodyMissing,
			"The text of %s is missing. Restore the broker's data from a backup, or delete the note.", n.id)
	}
	document, err := n.key.decrypt(entry.Value)
	if err != nil {
		return nil, sdk.Errorf(codeFailed,
			"The text of %s is damaged. Restore the broker's data from a backup, or delete the note.", n.id)
	}
	return document, nil
}

// getOptional returns an entry of version zero for a missing key.
func getOptional(ctx context.Context, key string) (sdk.Entry, error) {
	entry, err := sdk.Get(ctx, key)
	if sdk.Code(err) == sdk.NotFound {
		return entry, nil
	}
	return entry, err
}
