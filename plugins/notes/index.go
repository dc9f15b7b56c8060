package notes

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/sdk"
)

// index is the decrypted metadata of all notes as of one head. It lives in memory
// only, and never changes.
type index struct {
	headVersion uint64
	// outside are the keys of identity_file. stored is the plugin's own, if it has one.
	outside []key
	stored  *key
	byPath  map[string]*note
	// missingKey is the label of a key that some note needs, and that is not at hand.
	missingKey string
}

// loadIndex decrypts only what has changed since old, which may be nil.
func loadIndex(ctx context.Context, headVersion uint64, outside []key, old *index) (*index, error) {
	x := &index{headVersion: headVersion, outside: outside, byPath: map[string]*note{}}
	var err error
	if x.stored, _, err = loadStoredKey(ctx); err != nil {
		return nil, err
	}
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
		label, sealed := splitRecord(entry.Value)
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
			n = unsealNote(id, *k, sealed)
			if n.damaged {
				sdk.Log(ctx).Warn("a note's metadata is damaged, so it is listed in the folder "+damagedFolder, "id",
					id)
			}
			n.version = entry.Version
		}
		x.byPath[n.Path] = n
	}
	return x, nil
}

// keyOf returns nil if a note's key is not at hand. That locks all notes, so a damaged label must not pass for it.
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
	if len(keys) == 0 || labelForm.MatchString(label) {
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
	keys, ok := parseKeys(string(entry.Value))
	if !ok {
		return nil, "", sdk.Errorf(codeIdentityInvalid,
			"The notes' stored key is damaged. Restore the broker's data from a backup.")
	}
	return &keys[0], string(entry.Value), nil
}

// keys returns those at hand. The first is the one that notes are written to.
func (x *index) keys() []key {
	if x.stored == nil {
		return x.outside
	}
	return append(slices.Clone(x.outside), *x.stored)
}

// isCurrent takes the keys that identity_file holds now.
func (x *index) isCurrent(headVersion uint64, outside []key) bool {
	return x != nil && x.headVersion == headVersion && slices.EqualFunc(x.outside, outside, func(a, b key) bool {
		return a.public == b.public
	})
}

// after returns the index as it is once c has been applied, at version.
func (x *index) after(c change, version uint64) *index {
	next := *x
	next.headVersion, next.byPath = version, maps.Clone(x.byPath)
	for _, n := range c.written {
		n.version, next.byPath[n.Path] = version, n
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

func (x *index) sorted() []*note {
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

// holdsSpareKey reports whether the data directory still has a key, although one is supplied from outside.
func (x *index) holdsSpareKey() bool { return x.stored != nil && len(x.outside) > 0 }
