package shares

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/cli/filecopy"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

// transferRig has the file "here/big", a copy of it on the node, and an empty folder "to" on each side.
type transferRig struct {
	*testbed.Daemon
	node *testbed.Process
}

func newTransferRig(t *testing.T) *transferRig {
	d := &testbed.Daemon{Machine: testbed.NewMachine(t), T: t, Address: fmt.Sprint("127.0.0.1:", testbed.FreePort())}
	d.StartBroker()
	d.Token = d.NewToken("everything")
	r := &transferRig{d, startNode(d, "nas", "--share-write nas")}
	d.Sh("mkdir here to nas/to")
	d.WriteFile("here/big", string(testbed.RandomBytes(testbed.StallSize)))
	d.Sh("cp here/big nas/")
	return r
}

// part returns the path of the part in dir, once that has some bytes.
func (r *transferRig) part(dir string) (path string) {
	check.Eventually(r.T, "a part in "+dir, func() bool {
		parts := must.Get(filepath.Glob(filepath.Join(r.Home(), dir, ".*-part-*")))
		if len(parts) != 1 {
			return false
		}
		path = parts[0]
		info, err := os.Stat(path)
		return err == nil && info.Size() > 0
	})
	return path
}

// disturb copies into a folder "to", and holds the copy halfway while meanwhile runs.
func (r *transferRig) disturb(ctx context.Context, source, target string, meanwhile func(part string)) error {
	halfway, goOn := make(chan struct{}), make(chan struct{})
	pause := sync.OnceFunc(func() {
		close(halfway)
		select {
		case <-goOn:
		case <-r.T.Context().Done():
		}
	})
	opts := filecopy.Options{
		Client: &api.Client{DataDir: r.DataDir}, Recursive: true, Overwrite: true, RetryFor: check.Timeout,
		Notice: func(string) {},
		Progress: func(step string, done, total int64) {
			if step != "Reading" && done > total/2 {
				pause()
			}
		},
	}
	ended := testbed.Async(func() error {
		_, err := filecopy.Copy(ctx, opts, source, target)
		return err
	})
	check.Receive(r.T, halfway)
	meanwhile(r.part(strings.Replace(strings.TrimPrefix(target, r.Home()), "nas:", "nas/", 1)))
	close(goOn)
	return check.Receive(r.T, ended)
}

func TestARepeatedCommandResumes(t *testing.T) {
	t.Parallel()
	r := newTransferRig(t)
	for _, c := range []struct{ source, target, copy string }{
		{r.Home() + "/here/big", "nas:to", "nas/to/big"}, {r.Home() + "/here", "nas:to", "nas/to/here/big"},
		{"nas:big", r.Home() + "/to", "to/big"}, {"nas:to/here", r.Home() + "/to", "to/here/big"},
	} {
		ctx, interrupt := context.WithCancel(t.Context())
		err := r.disturb(ctx, c.source, c.target, func(string) { interrupt() })
		interrupt()
		check.Contains(t, err.Error(), "repeat the command")
		r.Sh("test ! -e " + c.copy)
		result := copied(r.Daemon, "-r --overwrite "+c.source+" "+c.target)
		check.Equal(t, c.copy+" resumed", result.Resumed > 0, true)
		check.Equal(t, "parts that are left", r.Sh("cmp here/big "+c.copy+" && find . -name '.*-part-*'"), "")
	}
}

func TestACopyOutlastsAKilledNodeAndBroker(t *testing.T) {
	t.Parallel()
	r := newTransferRig(t)
	killBoth := func(string) {
		r.node.Stop(syscall.SIGKILL)
		r.CrashAndRestart()
		r.node = startNode(r.Daemon, "nas", "--share-write nas")
	}
	must.Do(r.disturb(t.Context(), r.Home()+"/here/big", "nas:to", killBoth))
	must.Do(r.disturb(t.Context(), "nas:big", r.Home()+"/to", killBoth))
	r.Sh("cmp here/big nas/to/big && cmp here/big to/big")
}

func TestWrongBytesNeverBecomeTheFile(t *testing.T) {
	t.Parallel()
	r := newTransferRig(t)
	damage := func(path string, offset int64) {
		file := must.Get(os.OpenFile(path, os.O_WRONLY, 0))
		must.Get(file.WriteAt([]byte("damage"), offset))
		must.Do(file.Close())
	}
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	err := r.disturb(ctx, "nas:big", r.Home()+"/to", func(part string) {
		damage(part, 0)
		interrupt()
	})
	check.Contains(t, err.Error(), "interrupted")
	check.Equal(t, "resumed from a damaged part", copied(r.Daemon, "nas:big to").Resumed, 0)
	r.Sh("cmp here/big to/big && echo old > nas/to/big")

	source := r.Home() + "/here/big"
	err = r.disturb(t.Context(), source, "nas:to", func(string) { damage(source, testbed.StallSize-10) })
	check.Contains(t, err.Error(), "FILE_CORRUPT", "change while it was copied")
	check.Equal(t, "the target's folder", r.Sh("ls -A nas/to; cat nas/to/big"), "big\nold\n")
}
