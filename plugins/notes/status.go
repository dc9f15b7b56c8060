package notes

import (
	"context"
	"strings"

	"github.com/nexusd/nexusd/sdk"
)

const pageSize = 200

type report struct {
	envelope
	NotesCount int `json:"notes_count"`
	// Healthy says that every note has its text and its metadata, and that no change of key is under way.
	Healthy bool     `json:"encrypted_backup_ok"`
	Missing []string `json:"missing_encrypted,omitempty"`
	Damaged []string `json:"damaged_metadata,omitempty"`
	// KeySource is "none" before the first use, "stored" or "identity_file".
	KeySource    string `json:"key_source"`
	UnderOldKeys int    `json:"notes_under_old_key,omitempty"`
	*notePage
	NoPlaintextInGit bool `json:"plaintext_git_ignored"`
	NoKeysInGit      bool `json:"keys_git_ignored"`
}

type notePage struct {
	Notes      []summary `json:"notes"`
	Count      int       `json:"count"`
	NextOffset int       `json:"next_offset,omitempty"`
}

// status decrypts no document.
func (v *vault) status(ctx context.Context, action string, offset int) (report, error) {
	action = strings.ToLower(oneLine(action))
	if action != "" && action != "check" && action != "list" {
		return report{}, sdk.Errorf(codeInvalidStatus, "status_action must be check or list.")
	}
	x, err := v.open(ctx)
	if err != nil {
		return report{}, err
	}
	notes := x.sorted()
	r := report{NotesCount: len(notes), KeySource: "none", NoPlaintextInGit: true, NoKeysInGit: true}
	r.UnderOldKeys = len(x.underOldKeys())
	if len(x.external) > 0 {
		r.KeySource = "identity_file"
	} else if x.stored != nil {
		r.KeySource = "stored"
	}
	if r.Missing, err = missingDocuments(ctx, notes); err != nil {
		return report{}, err
	}
	for _, n := range notes {
		if n.damaged && len(r.Damaged) < pageSize {
			r.Damaged = append(r.Damaged, n.Path)
		}
	}
	r.Healthy = len(r.Missing)+len(r.Damaged) == 0 && r.UnderOldKeys == 0 && !x.hasUnusedStoredKey()
	if action == "list" {
		r.notePage = pageOf(notes, offset)
	}
	return r, nil
}

// missingDocuments returns the paths of up to a page of notes that have lost their text.
func missingDocuments(ctx context.Context, notes []*note) (paths []string, err error) {
	present := make(map[string]bool, len(notes))
	for entry, err := range sdk.Scan(ctx, sdk.Range{Prefix: documentPrefix, KeysOnly: true}) {
		if err != nil {
			return nil, err
		}
		present[entry.Key] = true
	}
	for _, n := range notes {
		if present[documentKey(n.id)] || len(paths) == pageSize {
			continue
		}
		// It may just have been deleted.
		current, err := getOptional(ctx, metadataKey(n.id))
		if err != nil {
			return nil, err
		}
		if current.Version == n.version {
			paths = append(paths, n.Path)
		}
	}
	return paths, nil
}

func pageOf(notes []*note, offset int) *notePage {
	start := min(max(offset, 0), len(notes))
	end := min(start+pageSize, len(notes))
	p := &notePage{Notes: []summary{}, Count: end - start}
	for _, n := range notes[start:end] {
		p.Notes = append(p.Notes, n.summarize(0))
	}
	if end < len(notes) {
		p.NextOffset = end
	}
	return p
}

type maintenance struct {
	envelope
	Algorithm       string `json:"algorithm"`
	Recipient       string `json:"recipient"`
	IdentityCreated bool   `json:"identity_created,omitempty"`
	EncryptedCount  int    `json:"encrypted_count,omitempty"`
}

// maintain does now what would otherwise happen by itself: make the key, and finish a change of key.
func (v *vault) maintain(ctx context.Context, action string) (m maintenance, err error) {
	switch strings.ToLower(oneLine(action)) {
	case "init", "init-encryption":
	case "", "sync-encrypted", "encrypt-all":
		if _, err := v.rekey(ctx); err != nil {
			return m, err
		}
		x, err := v.open(ctx)
		if err != nil {
			return m, err
		}
		m.EncryptedCount = len(x.byPath)
	default:
		return m, sdk.Errorf(codeInvalidMaintenance,
			"maintenance_action must be init, init-encryption, sync-encrypted or encrypt-all.")
	}
	k, created, err := v.ensureKey(ctx)
	m.Algorithm, m.Recipient, m.IdentityCreated = k.algorithm, k.public, created
	return m, err
}
