// Package datadir guards a broker's data directory: one process has it at a time, and it is either a single broker's,
// with the database in it, or that of a cluster's member.
package datadir

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/gofrs/flock"

	"github.com/nexusd/nexusd/internal/atomicfile"
)

// The names in a data directory.
const (
	// LockFile is in each that has been opened.
	LockFile = "lock"
	// DatabaseFolder is in a single broker's, and MemberFile in a member's.
	DatabaseFolder = "db"
	MemberFile     = "cluster-member"
)

// Lock makes a data directory, and keeps other brokers out of it.
func Lock(dir string) (*flock.Flock, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, fmt.Errorf("cannot create the data directory: %w", err)
	}
	lock := flock.New(filepath.Join(dir, LockFile))
	if locked, err := lock.TryLock(); err != nil {
		return nil, fmt.Errorf("cannot lock the data directory: %w", err)
	} else if !locked {
		return nil, fmt.Errorf("another nexusd is already running on %s; stop it, or give this one another --data-dir",
			dir)
	}
	return lock, nil
}

func has(dir, name string) bool {
	_, err := os.Stat(filepath.Join(dir, name))
	return err == nil
}

// IsSingle reports whether a single broker has its database in dir.
func IsSingle(dir string) bool { return has(dir, DatabaseFolder) }

// IsMember reports whether a member of a cluster has used dir.
func IsMember(dir string) bool { return has(dir, MemberFile) }

// CheckNotMember refuses a directory in which a new database would pass for the cluster's data.
func CheckNotMember(dir string) error {
	if !IsMember(dir) {
		return nil
	}
	return fmt.Errorf(`%s belongs to a member of a cluster, whose data is in PostgreSQL; give --database-url and `+
		`--sealing-key-file. To go back to a single broker, run "nexusd backup FILE" with those flags, and then `+
		`"nexusd restore FILE" without them into a new --data-dir`, dir)
}

// CheckNotSingle refuses a directory whose data a member of a cluster would ignore.
func CheckNotSingle(dir string) error {
	if !IsSingle(dir) {
		return nil
	}
	return fmt.Errorf(`%s holds a single broker's data, which --database-url would leave behind. To move it, run `+
		`"nexusd backup FILE" without that flag, then "nexusd restore FILE" with it and --sealing-key-file, and give `+
		`each broker a new --data-dir`, dir)
}

// MarkMember makes dir a member's.
func MarkMember(dir string) error {
	if IsMember(dir) {
		return nil
	}
	const note = "This broker's data is in the PostgreSQL database of its --database-url.\n"
	return atomicfile.WriteFile(filepath.Join(dir, MemberFile), []byte(note), 0o600)
}
