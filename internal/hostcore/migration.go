package hostcore

import (
	"errors"
	"maps"
	"strings"

	"github.com/nexusd/nexusd/internal/fault"
)

// NeedsMigration reports whether a plugin of this format must migrate what is
// stored. No other process of the plugin may run while it does.
func (s *State) NeedsMigration(format uint32) (bool, error) {
	h, err := readHeader(s.KV)
	if err == nil && h.Used > 0 && h.Format > format {
		err = fault.New(fault.Conflict,
			"The stored data of %s has format %d, but this version knows only up to %d. "+
				"Install a newer one, or remove the plugin with --purge.", s.Name, h.Format, format)
	}
	return h.Format != format, err
}

// StoredFormat returns the format of a plugin's data, and whether it has any.
func StoredFormat(kv KV) (format uint32, hasData bool, err error) {
	h, err := readHeader(kv)
	return h.Format, h.Used > 0 || h.UsedBefore != nil && *h.UsedBefore > 0, err
}

// migrate runs start, which is given the stored format, as one transaction
// however many batches it takes: each batch first saves what it replaces.
func (s *State) migrate(format uint32, commit Updater, start func(stored uint32) error) error {
	// The undoing of an earlier one may have failed, for instance on a full disk.
	if err := s.recoverMigration(); err != nil {
		return err
	}
	needed, err := s.NeedsMigration(format)
	if err != nil {
		return err
	}
	if !needed {
		if err := start(format); err != nil {
			return err
		}
		return commit(func(Tx) error { return nil })
	}
	s.migrating.Lock()
	defer s.migrating.Unlock()
	var stored uint32
	err = s.updateHeader(s.KV.Update, func(_ Tx, h *header) error {
		stored = h.Format
		h.UsedBefore, h.ByUserBefore = new(h.Used), maps.Clone(h.ByUser)
		if h.Used == 0 {
			stored = format // there is nothing to migrate
		}
		return nil
	})
	if err == nil {
		err = start(stored)
	}
	if err == nil {
		err = s.updateHeader(commit, func(_ Tx, h *header) error {
			h.Format = format
			h.UsedBefore, h.ByUserBefore = nil, nil
			return nil
		})
	}
	if err != nil {
		return errors.Join(err, s.recoverMigration())
	}
	_ = s.recoverMigration() // the migration is committed, and the next start deletes the copies that are left
	return nil
}

func (s *State) updateHeader(update Updater, change func(Tx, *header) error) error {
	s.writing.Lock()
	defer s.writing.Unlock()
	return changeHeader(update, change)
}

// undoPrefixes says where the copies of each kind of key go.
var undoPrefixes = map[string]string{dataPrefix: undoPrefix, userPrefix: userUndoPrefix}

// saveUndo keeps what a key held before the migration, behind a byte that lets it be empty.
func saveUndo(tx Tx, key string, old []byte) error {
	kind, rest, _ := strings.Cut(key, "/")
	key = undoPrefixes[kind+"/"] + rest
	if saved, err := tx.Get(key); err != nil || saved != nil {
		return err
	}
	return tx.Set(key, append([]byte{0}, old...))
}

// recoverMigration undoes a migration that did not finish, and tidies up after one that
// did. It can be cut short and repeated.
func (s *State) recoverMigration() error {
	s.writing.Lock()
	defer s.writing.Unlock()
	h, err := readHeader(s.KV)
	if err == nil && h.UsedBefore != nil && s.Shared != nil {
		// A commit that got no answer may still be on its way. It has read the header, so it cannot follow this write.
		err = changeHeader(s.KV.Update, func(_ Tx, stored *header) error {
			h = *stored
			return nil
		})
	}
	if err != nil {
		return err
	}
	for prefix, copies := range undoPrefixes {
		restore := func(tx Tx, key string) error {
			saved, err := tx.Get(key)
			if err != nil {
				return err
			}
			return put(tx, prefix+strings.TrimPrefix(key, copies), saved[1:])
		}
		if h.UsedBefore == nil {
			restore = doNothing
		}
		if err := deleteEach(s.KV, copies, restore); err != nil {
			return err
		}
	}
	if h.UsedBefore == nil {
		return nil
	}
	return changeHeader(s.KV.Update, func(_ Tx, h *header) error {
		h.Used, h.ByUser = *h.UsedBefore, h.ByUserBefore
		h.UsedBefore, h.ByUserBefore = nil, nil
		return nil
	})
}
