//go:build cluster

package cluster

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/platform/store/storetest"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/broker/internal/testbed/pebble"
)

func freeAddress() string { return fmt.Sprint("127.0.0.1:", testbed.FreePort()) }

// joinFlags returns the flags of each new broker process of one cluster. In one process, certmagic's globals would
// answer the challenges.
func joinFlags(t *testing.T) func() string {
	db := storetest.NewDatabase(t)
	return func() string {
		return fmt.Sprintf(" --database-url '%s' --sealing-key-file %s --peer-url https://%s ",
			db.URL, db.KeyFile, freeAddress())
	}
}

func TestBrokersThatStartTogetherMakeOneCA(t *testing.T) {
	t.Parallel()
	join := joinFlags(t)
	var started []*testbed.Process
	machines := []*testbed.Machine{testbed.NewMachine(t), testbed.NewMachine(t), testbed.NewMachine(t)}
	for _, m := range machines {
		started = append(started, m.Start("nexusd serve --self-signed --listen 127.0.0.1:0"+join()))
	}
	started[0].Output.Await(t, "broker is ready")
	for i, m := range machines {
		address := started[i].Find(t, `"listen":"([^"]+)".*broker is ready`)
		check.Equal(t, "with the first one's CA", machines[0].NewClient(address, "").Get("/healthz").Status, 200)
		check.Equal(t, "with its own copy", m.NewClient(address, "").Get("/healthz").Status, 200)
		check.Equal(t, "the files", m.Sh(`ls "$NEXUS_DATA_DIR/tls"`), "ca.pem\n")
	}

	single := testbed.NewMachine(t)
	single.Sh(`mkdir -p -m 700 "$NEXUS_DATA_DIR" && cd "$NEXUS_DATA_DIR" && mkdir tls && ` +
		`echo mine | tee tls/ca.pem > tls/ca.key`)
	check.Contains(t, single.ShFails("nexusd serve --self-signed --listen 127.0.0.1:0"+join()), "a new --data-dir")
	check.Equal(t, "its CA", string(must.Get(os.ReadFile(filepath.Join(single.DataDir, "tls/ca.pem")))), "mine\n")
}

func TestABrokerAnswersTheChallengeOfAnother(t *testing.T) {
	t.Parallel()
	for _, challenge := range []string{"http-01", "tls-alpn-01"} {
		t.Run(challenge, func(t *testing.T) {
			t.Parallel()
			ca, join := pebble.New(t, 0), joinFlags(t)
			ca.Paused.Lock()
			resume := sync.OnceFunc(ca.Paused.Unlock)
			defer resume()
			m := testbed.NewMachine(t)
			ordering, first := m.Serve(ca.Flags(freeAddress(), freeAddress()) + join())
			ordering.Output.Await(t, "obtaining certificate")
			flags := ca.Flags(ca.TLSAddress, freeAddress())
			if challenge == "http-01" {
				flags = ca.Flags(freeAddress(), ca.HTTPAddress)
			}
			answering, second := testbed.NewMachine(t).Serve(flags + join())
			resume()

			check.Eventually(t, "both certificates", func() bool {
				return pebble.Serial(first) != "" && pebble.Serial(second) != ""
			})
			check.Equal(t, "the second's serial", pebble.Serial(second), pebble.Serial(first))
			check.Equal(t, "certificates issued", ca.Issued.Load(), 1)
			check.Contains(t, answering.Output.String(), `"challenge":"`+challenge+`"`, `"distributed":true`)
			check.Equal(t, "on disk", strings.Contains(m.Sh(`ls "$NEXUS_DATA_DIR"`), "acme"), false)
			check.Equal(t, "exit status", ordering.Stop(syscall.SIGTERM), 0)
		})
	}
}

func TestABrokerTakesOverTheOrderOfOneThatWasKilled(t *testing.T) {
	t.Parallel()
	ca, join := pebble.New(t, 0), joinFlags(t)
	ca.Paused.Lock()
	resume := sync.OnceFunc(ca.Paused.Unlock)
	defer resume()
	const silence = "--peer-silence 2s"
	ordering, _ := testbed.NewMachine(t).Serve(ca.Flags(freeAddress(), freeAddress()) + join() + silence)
	ordering.Output.Await(t, "obtaining certificate")
	waiting, _ := testbed.NewMachine(t).Serve(ca.Flags(ca.TLSAddress, ca.HTTPAddress) + join() + silence)
	waiting.Output.Await(t, "acquiring lock")
	ordering.Stop(syscall.SIGKILL)
	resume()
	check.Eventually(t, "a certificate", func() bool { return ca.Client(t, "").Get("/healthz").Status == 200 })
	check.Equal(t, "certificates issued", ca.Issued.Load(), 1)
}
