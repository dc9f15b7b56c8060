package hostcore

import (
	"errors"
	"strings"

	"github.com/nexusd/nexusd/internal/fault"
)

// NeedsMigration reports whether a plugin of this format must migrate what is
// stored. No other process of the plugin may run while it does.
func (s *Site) NeedsMigration(format uint32) (bool, error) {
	st, err := s.state()
	if err == nil && st.Used > 0 && st.Format > format {
		err = fault.New(fault.Conflict,
			"The stored data of %s has format %d, but this version knows only up to %d. "+
				"Install a newer one, or remove the plugin with --purge.",
			s.Name, st.Format, format)
	}
	return st.Format != format, err
}

// StoredFormat returns the format of a plugin's data, and whether it has any.
func StoredFormat(kv KV) (format uint32, hasData bool, err error) {
	var st state
	err = kv.View(func(tx Tx) error { return getJSON(tx, stateKey, &st) })
	return st.Format, st.Used > 0 || st.UsedBefore != nil && *st.UsedBefore > 0, err
}

// migrate runs start, which is given the stored format, as one transaction
// however many batches it takes: each batch first saves what it replaces.
func (s *Site) migrate(format uint32, commit Updater, start func(stored uint32) error) error {
	// The undoing of an earlier one may have failed, for instance on a full disk.
	if err := s.settleMigration(); err != nil {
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
	var stored uint32
	err = s.alone(s.KV.Update, func(_ Tx, st *state) error {
		stored, st.UsedBefore = st.Format, new(st.Used)
		if st.Used == 0 {
			stored = format // there is nothing to migrate
		}
		return nil
	})
	if err == nil {
		err = start(stored)
	}
	if err == nil {
		err = s.alone(commit, func(_ Tx, st *state) error {
			st.Format, st.UsedBefore = format, nil
			return nil
		})
	}
	if err != nil {
		return errors.Join(err, s.settleMigration())
	}
	_ = s.settleMigration() // the migration is committed, and the next start deletes the copies that are left
	return nil
}

func (s *Site) alone(update Updater, change func(Tx, *state) error) error {
	s.writing.Lock()
	defer s.writing.Unlock()
	return changeState(update, change)
}

// remember keeps what a key held before the migration, behind a byte that lets it be empty.
func remember(tx Tx, key string, old []byte) error {
	if saved, err := tx.Get(undoPrefix + key); err != nil || saved != nil {
		return err
	}
	return tx.Set(undoPrefix+key, append([]byte{0}, old...))
}

// settleMigration undoes one that did not finish, and tidies up after one that
// did. It can be cut short and repeated.
func (s *Site) settleMigration() error {
	s.writing.Lock()
	defer s.writing.Unlock()
	st, err := s.state()
	if err != nil {
		return err
	}
	if st.UsedBefore == nil {
		return drain(s.KV, undoPrefix, func(Tx, string) error { return nil })
	}
	err = drain(s.KV, undoPrefix, func(tx Tx, key string) error {
		saved, err := tx.Get(key)
		if err != nil {
			return err
		}
		return put(tx, dataPrefix+strings.TrimPrefix(key, undoPrefix), saved[1:])
	})
	if err != nil {
		return err
	}
	return changeState(s.KV.Update, func(_ Tx, st *state) error {
		st.Used, st.UsedBefore = *st.UsedBefore, nil
		return nil
	})
}
