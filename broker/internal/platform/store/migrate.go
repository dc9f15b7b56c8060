package store

import (
	"cmp"
	"fmt"
)

// migrations[n] turns format n+1 into the next; only append to it. Add one for each change that an older broker would
// misread. It may take many transactions, and must be able to run again over its own unfinished work.
var migrations = []func(Store) error{splitManagementRecords}

// Format is the version of the data that this program writes.
func Format() int { return len(migrations) + 1 }

// StoredFormat returns the format that the data has reached. Below Format, it needs Migrate before any other use than
// Dump.
func StoredFormat(s Store) (int, error) {
	record, err := readFormat(s)
	return cmp.Or(record.Reached, record.Version), err
}

// Migrate brings the data to Format. It first calls backUp, unless it resumes a migration that did: half-migrated data
// is no way back.
func Migrate(s Store, backUp func() error) error {
	record, err := readFormat(s)
	if err != nil || record.Version == Format() && record.Reached == 0 {
		return err
	}
	if record.Reached == 0 {
		if err := backUp(); err != nil {
			return err
		}
		record.Reached = record.Version
	}
	save := func() error { return s.Update(func(tx Tx) error { return SetJSON(tx, FormatKey, record) }) }
	for record.Version = Format(); record.Reached < record.Version; record.Reached++ {
		if err = save(); err == nil {
			err = migrations[record.Reached-1](s)
		}
		if err != nil {
			return fmt.Errorf("cannot migrate the data from format %d; the next start tries again, and the data "+
				"directory's backups folder has the way back: %w", record.Reached, err)
		}
	}
	record.Reached = 0
	return save()
}
