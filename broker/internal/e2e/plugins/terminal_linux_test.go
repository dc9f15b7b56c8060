package plugins

import (
	"fmt"
	"io"
	"os"
	"sync"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestACommandOnATerminal(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.Sh(installWithCommand(d.Machine, "alpha", "hi"))

	keyboard := must.Get(os.OpenFile("/dev/ptmx", os.O_RDWR|syscall.O_NOCTTY, 0))
	defer keyboard.Close()
	must.Do(unix.IoctlSetPointerInt(int(keyboard.Fd()), unix.TIOCSPTLCK, 0))
	path := fmt.Sprint("/dev/pts/", must.Get(unix.IoctlGetInt(int(keyboard.Fd()), unix.TIOCGPTN)))
	terminal := must.Get(os.OpenFile(path, os.O_RDWR|syscall.O_NOCTTY, 0))
	screen := check.NewTranscript(t, "the terminal")
	var showing sync.WaitGroup
	showing.Go(func() { _, _ = io.Copy(screen, keyboard) })
	t.Cleanup(func() { // after the commands have ended
		_ = terminal.Close()
		showing.Wait()
	})
	echoes := func() bool {
		return must.Get(unix.IoctlGetTermios(int(terminal.Fd()), unix.TCGETS)).Lflag&unix.ECHO != 0
	}
	run := func(command string) *testbed.Process {
		return d.StartCommand(d.Command(fmt.Sprintf("exec nexusd hi %s <%s >%[2]s 2>&1", command, path)), command)
	}

	run("secret")
	check.Eventually(t, "hidden input", func() bool { return !echoes() })
	must.Get(keyboard.WriteString("hunter2\n"))
	screen.Await(t, "7 bytes")

	asking := run("save out --secret")
	check.Eventually(t, "hidden input", func() bool { return !echoes() })
	check.Equal(t, "interrupted", asking.Stop(syscall.SIGINT), 1)
	check.Equal(t, "the terminal is restored", echoes(), true)
	d.Sh("test ! -e out")

	screen.Await(t, "Sav\ufffd[2Jing")
	check.Contains(t, screen.String(), "Pass\ufffd[2Jword: ")
	check.Lacks(t, screen.String(), "hunter2", "\x1b[2J")
}
