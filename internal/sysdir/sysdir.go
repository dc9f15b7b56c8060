// Package sysdir knows the folder of a program's system service, which the .deb
// makes and gives to a user of the program's name.
package sysdir

import (
	"fmt"
	"os"
	"path/filepath"
)

// Service is a program's system service.
type Service struct {
	program string
	// Dir is empty on a machine that has no such service.
	Dir      string
	uid, gid int
}

// Of looks for the program's service.
func Of(program string) Service { return in("/var/lib", program) }

func in(parent, program string) Service {
	dir := filepath.Join(parent, program)
	uid, gid, found := owner(dir)
	if !found {
		return Service{}
	}
	return Service{program, dir, uid, gid}
}

// Reachable reports whether this process can open the service's folder.
func (s Service) Reachable() bool { return s.Dir != "" && (os.Geteuid() == 0 || os.Geteuid() == s.uid) }

// Owns reports whether dir is the service's folder.
func (s Service) Owns(dir string) bool {
	ours, err := os.Stat(s.Dir)
	theirs, otherErr := os.Stat(dir)
	return err == nil && otherErr == nil && os.SameFile(ours, theirs)
}

// DropPrivileges turns root into the service's user for good, if dir is the service's.
// A command calls it before it writes there: the service could not open root's files.
func (s Service) DropPrivileges(dir string) error {
	if !s.Owns(dir) || os.Geteuid() != 0 || s.uid == 0 {
		return nil
	}
	if err := become(s.uid, s.gid); err != nil {
		return fmt.Errorf("cannot become the owner of %s: %w", dir, err)
	}
	return nil
}

// CheckUser keeps another user from running the program on the service's folder.
func (s Service) CheckUser(dir, flag string) error {
	if !s.Owns(dir) || os.Geteuid() == s.uid {
		return nil
	}
	return fmt.Errorf("%s belongs to the %s service. %s To run one of your own, give it another %s", dir, s.program,
		s.HowToConfigure(), flag)
}

// HowToConfigure is a sentence for the service's administrator.
func (s Service) HowToConfigure() string {
	return fmt.Sprintf(`Put its settings in /etc/default/%[1]s, and run "sudo systemctl restart %[1]s".`, s.program)
}

// ErrSocketPathTooLong reports a data directory whose sockets need /tmp, and cannot have it.
func ErrSocketPathTooLong(dataDir string) error {
	return fmt.Errorf("the path of %s is too long for sockets, and /tmp cannot be written; choose a shorter --data-dir",
		dataDir)
}
