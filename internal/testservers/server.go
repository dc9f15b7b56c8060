// Package testservers runs the real servers that a cluster needs, for tests and scripts: PostgreSQL, PgBouncer and
// HAProxy. Each listens on loopback, and keeps its files in a temporary folder until Close.
package testservers

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"
	"time"
)

const (
	startTimeout = time.Minute
	stopTimeout  = 30 * time.Second
	pollEvery    = 10 * time.Millisecond
	logTailBytes = 4000
)

// server is a program and its folder. It is for one goroutine at a time.
type server struct {
	name, dir string
	// account is nil for that of this process.
	account *syscall.Credential
	cmd     *exec.Cmd
	exited  chan struct{}
}

func newServer(name string) (server, error) {
	dir, err := os.MkdirTemp("", "nexusd-"+name+"-")
	return server{name: name, dir: dir}, err
}

// leaveRoot hands the folder to the user postgres if we are root, as which PostgreSQL and PgBouncer refuse to run.
func (s *server) leaveRoot() error {
	if os.Geteuid() != 0 {
		return nil
	}
	account, err := user.Lookup("postgres")
	if err != nil {
		return fmt.Errorf("%s does not run as root: %w", s.name, err)
	}
	uid, uidErr := strconv.Atoi(account.Uid)
	gid, gidErr := strconv.Atoi(account.Gid)
	s.account = &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}
	return errors.Join(uidErr, gidErr, os.Chown(s.dir, uid, gid))
}

// find looks on PATH, and then where Debian puts servers.
func find(program string) (string, error) {
	if path, err := exec.LookPath(program); err == nil {
		return path, nil
	}
	paths, _ := filepath.Glob("/usr/lib/postgresql/*/bin/" + program) // the pattern is valid
	slices.Reverse(paths)
	for _, path := range append(paths, "/usr/sbin/"+program) {
		if _, err := os.Stat(path); err == nil {
			return path, nil
		}
	}
	return "", fmt.Errorf("cannot find %s; on Debian, install postgresql, pgbouncer and haproxy", program)
}

func (s *server) path(name string) string { return filepath.Join(s.dir, name) }

// write makes a file that the server's account can read. The folder keeps others out.
func (s *server) write(name, text string) error {
	if err := os.WriteFile(s.path(name), []byte(text), 0o600); err != nil || s.account == nil {
		return err
	}
	return os.Chown(s.path(name), int(s.account.Uid), int(s.account.Gid))
}

// launch starts a program, which gets the signal orphaned if this process dies.
func (s *server) launch(orphaned syscall.Signal, program string, args ...string) error {
	path, err := find(program)
	if err != nil {
		return err
	}
	log, err := os.OpenFile(s.path("log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	cmd := exec.Command(path, args...) //nolint:gosec // one of three known programs
	cmd.Dir, cmd.Env, cmd.Stdout, cmd.Stderr = s.dir, []string{"LC_ALL=C"}, log, log
	// Its own process group keeps Ctrl-C away, so that it outlives its clients.
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: s.account, Setpgid: true}
	signalWhenOrphaned(cmd.SysProcAttr, orphaned)
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("cannot start %s: %w", program, err)
	}
	exited := make(chan struct{})
	s.cmd, s.exited = cmd, exited
	go func() {
		defer close(exited)
		_ = cmd.Wait() // await reports an early exit, with the log
	}()
	return nil
}

// await repeats check until it passes or the program exits.
func (s *server) await(check func() error) error {
	deadline := time.After(startTimeout)
	for {
		err := check()
		if err == nil {
			return nil
		}
		select {
		case <-s.exited:
			return fmt.Errorf("%s exited: %s", s.name, s.Log())
		case <-deadline:
			return fmt.Errorf("waited %v for %s: %w: %s", startTimeout, s.name, err, s.Log())
		case <-time.After(pollEvery):
		}
	}
}

// stop does nothing if the program does not run.
func (s *server) stop(signal syscall.Signal) error {
	if s.cmd == nil {
		return nil
	}
	process := s.cmd.Process
	s.cmd = nil
	_ = process.Signal(signal) // it may have ended
	select {
	case <-s.exited:
		return nil
	case <-time.After(stopTimeout):
		_ = process.Kill() // it may just have ended
		<-s.exited
		return fmt.Errorf("%s still ran %v after the signal %q: %s", s.name, stopTimeout, signal, s.Log())
	}
}

func (s *server) close(signal syscall.Signal) error {
	return errors.Join(s.stop(signal), os.RemoveAll(s.dir))
}

// PID is the id of the server's first process, while it runs.
func (s *server) PID() int { return s.cmd.Process.Pid }

// Log returns the end of what the server has printed.
func (s *server) Log() string {
	log, _ := os.ReadFile(s.path("log")) // without one, it has printed nothing
	return string(log[max(len(log)-logTailBytes, 0):])
}

func loopback(port int) string { return "127.0.0.1:" + strconv.Itoa(port) }
