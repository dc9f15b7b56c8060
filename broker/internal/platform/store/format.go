package store

import (
	"bytes"
	"cmp"
	"context"
	"crypto/hmac"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/platform/keyring"
)

// FormatKey holds the record that says which format the data has.
const FormatKey = "format"

func keyCheck(keys keyring.Keyring) []byte { return keys.Key("key check") }

// migrations[n] turns format n+1 into the next; only append to it. Add one for each change that an older broker would
// misread. It may take many transactions, and must be able to run again over its own unfinished work.
var migrations = []func(context.Context, Store) error{
	func(ctx context.Context, s Store) error {
		if err := splitManagementRecords(ctx, s); err != nil {
			return err
		}
		return makeOwnerFirstUser(ctx, s)
	},
}

// Format is the version of the data that this program writes.
func Format() int { return len(migrations) + 1 }

type formatRecord struct {
	// Version rises before a migration begins, so that an older broker refuses what is half done.
	Version int `json:"version"`
	// Reached is set during a migration, to the last format that the data wholly had.
	Reached int `json:"reached,omitempty"`
	// KeyCheck recognises the sealing key that belongs to this database.
	KeyCheck []byte `json:"key_check"`
}

func (r formatRecord) save(ctx context.Context, s Store) error {
	return s.Update(ctx, func(tx Tx) error { return SetJSON(tx, FormatKey, r) })
}

func (r formatRecord) checkVersion(subject string) error {
	if r.Version > Format() {
		return fmt.Errorf("%s has data format %d, but this nexusd knows only up to %d; run the newer nexusd that "+
			"wrote it, or restore a backup from before the upgrade", subject, r.Version, Format())
	}
	return nil
}

// CheckFormat refuses data that is newer than this program. name is what the error calls the store.
func CheckFormat(tx Tx, name string) error {
	record, err := GetJSON[formatRecord](tx, FormatKey)
	return cmp.Or(err, record.checkVersion(name))
}

// CheckDump says why a dump with this value of FormatKey and this sealing key would not open.
func CheckDump(format, secret []byte) error {
	var record formatRecord
	if json.Unmarshal(format, &record) != nil || !hmac.Equal(record.KeyCheck, keyCheck(keyring.Parse(secret))) {
		return errors.New("it lacks a database, or that database's sealing key")
	}
	return record.checkVersion("it")
}

// Init checks a store that has just been opened, and loads its keys from keyFile. Only a new store gets new keys. name
// is what errors call the store.
func Init(ctx context.Context, s Store, name, keyFile string) (keys keyring.Keyring, err error) {
	err = s.Update(ctx, func(tx Tx) error {
		record, err := GetJSON[formatRecord](tx, FormatKey)
		isNew := errors.Is(err, ErrNotFound)
		if err != nil && !isNew {
			return err
		}
		if err := record.checkVersion(name); err != nil {
			return err
		}
		keys, err = keyring.Load(keyFile, isNew)
		switch {
		case err != nil:
			return err
		case isNew:
			return SetJSON(tx, FormatKey, formatRecord{Version: Format(), KeyCheck: keyCheck(keys)})
		case !hmac.Equal(record.KeyCheck, keyCheck(keys)):
			return ErrWrongKey(keyFile)
		}
		return nil
	})
	return keys, err
}

// ErrWrongKey says that a key file belongs to other data.
func ErrWrongKey(keyFile string) error {
	return fmt.Errorf("%s is not this database's sealing key; restore the right one from a backup", keyFile)
}

// StoredFormat returns the format that the data has reached. Below Format, it needs Migrate before any other use than
// Dump.
func StoredFormat(ctx context.Context, s Store) (int, error) {
	record, err := ReadJSON[formatRecord](ctx, s, FormatKey)
	return cmp.Or(record.Reached, record.Version), err
}

// Migrate brings the data to Format. It first calls backUp, unless it resumes a migration that did: half-migrated data
// is no way back.
func Migrate(ctx context.Context, s Store, backUp func() error) error {
	record, err := ReadJSON[formatRecord](ctx, s, FormatKey)
	if err != nil || record.Version == Format() && record.Reached == 0 {
		return err
	}
	if record.Reached == 0 {
		if err := backUp(); err != nil {
			return err
		}
		record.Reached = record.Version
	}
	for record.Version = Format(); record.Reached < record.Version; record.Reached++ {
		if err = record.save(ctx, s); err == nil {
			err = migrations[record.Reached-1](ctx, s)
		}
		if err != nil {
			return fmt.Errorf("cannot migrate the data from format %d; the next start tries again, and the data "+
				"directory's backups folder has the way back: %w", record.Reached, err)
		}
	}
	record.Reached = 0
	return record.save(ctx, s)
}

// splitManagementRecords is a part of turning format 1 into 2. It moves the management records of each audit batch to a
// key of their own. It shares no code with package audit, whose format may change again.
func splitManagementRecords(ctx context.Context, s Store) error {
	const maxKeys = 256 // in one transaction
	const maxBytes = 4 << 20
	for after := ""; ; {
		var last string
		err := s.Update(ctx, func(tx Tx) error {
			tx.Raise(Routine)
			var keys []string
			err := tx.ScanKeys("audit/", after, Ascending, func(key string) (bool, error) {
				keys = append(keys, key)
				return len(keys) < maxKeys, nil
			})
			for read := 0; len(keys) > 0 && err == nil && read <= maxBytes; keys = keys[1:] {
				var size int
				last = keys[0]
				size, err = splitBatch(tx, last)
				read += size
			}
			return err
		})
		if err != nil || last == "" {
			return err
		}
		after = last
	}
}

// splitBatch numbers the lines, so that the two parts can be read in their order. It returns the bytes that it read.
func splitBatch(tx Tx, key string) (int, error) {
	fields := strings.Split(key, "/")
	if len(fields) != 3 { // it has been split
		return 0, nil
	}
	batch, err := tx.Get(key)
	if err != nil {
		return 0, err
	}
	var management, rest []byte
	for position, line := range slices.Collect(bytes.Lines(batch)) {
		into := &rest
		if isManagementRecord(line) {
			into = &management
		}
		*into = fmt.Appendf(*into, "%s,\"n\":%d}\n", bytes.TrimSuffix(line, []byte("}\n")), position)
	}
	if management == nil {
		return len(batch), nil
	}
	keyOf := func(lines []byte) string { return fmt.Sprintf("%s/%s/%d", fields[0], fields[1], len(lines)) }
	err = errors.Join(tx.Delete(key), tx.Set(keyOf(management)+"/management", management))
	if rest != nil {
		err = errors.Join(err, tx.Set(keyOf(rest), rest))
	}
	return len(batch), err
}

func isManagementRecord(line []byte) bool {
	var r struct {
		WhoID                string `json:"who_id"`
		Action, Via, Outcome string
	}
	if json.Unmarshal(line, &r) != nil {
		return false
	}
	family, _, _ := strings.Cut(r.Action, ".")
	byOwner := r.WhoID == "local" || strings.HasPrefix(r.WhoID, "api_") || strings.HasPrefix(r.WhoID, "signin_")
	if r.Via != "" || family == "route" { // a plugin's own record, or a request to one of its routes
		return byOwner && (family == r.Via || family == "route") && r.Action != "call"
	}
	families := []string{"token", "grant", "pairing", "node", "owner", "plugin", "approval", "backup"}
	return slices.Contains(families, family) && r.Action != "node.request" && (byOwner || r.Outcome == "ok")
}
