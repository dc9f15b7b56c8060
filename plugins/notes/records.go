package notes

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"strings"
	"time"

	"github.com/nexusd/nexusd/sdk"
)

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

// newID owes nothing to the note, and so lasts through a change of key.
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
	// damaged says that its metadata is made up, since its own cannot be read.
	damaged bool
}

func newNote(id string, k key, m metadata) *note {
	return &note{metadata: m, id: id, key: k, searchable: searchableOf(m)}
}

// seal returns the operations that store n with this document.
func (n *note) seal(document []byte) ([]sdk.Op, error) {
	encoded, err := json.Marshal(n.metadata)
	if err != nil {
		return nil, err
	}
	sealedMetadata, err := n.key.encrypt(encoded)
	if err != nil {
		return nil, err
	}
	sealedDocument, err := n.key.encrypt(document)
	return []sdk.Op{
		sdk.Put(metadataKey(n.id), append([]byte(n.key.label()+"\n"), sealedMetadata...)),
		sdk.Put(documentKey(n.id), sealedDocument),
	}, err
}

// splitRecord parts a metadata record into its key's label and the age file.
func splitRecord(record []byte) (label string, sealed []byte) {
	first, sealed, _ := bytes.Cut(record, []byte("\n"))
	return string(first), sealed
}

// unsealNote gives a note with damaged metadata a path, at which its text can still be read, exported or deleted.
func unsealNote(id string, k key, sealed []byte) *note {
	var m metadata
	if encoded, err := k.decrypt(sealed); err == nil && json.Unmarshal(encoded, &m) == nil {
		return newNote(id, k, m)
	}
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
		if err != nil {
			return nil, err
		}
		if current.Version != n.version {
			return nil, sdk.Errorf(sdk.Conflict, "%s has just changed.", n.id)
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

// isLostText reports whether err, from document, concerns that note alone.
func isLostText(err error) bool {
	return sdk.Code(err) == codeBodyMissing || sdk.Code(err) == codeFailed
}

// getOptional returns an entry of version zero for a missing key.
func getOptional(ctx context.Context, key string) (sdk.Entry, error) {
	entry, err := sdk.Get(ctx, key)
	if sdk.Code(err) == sdk.NotFound {
		return entry, nil
	}
	return entry, err
}
