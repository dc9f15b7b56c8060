package monitor_test

import (
	"crypto/x509"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/event"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/badger"
	"github.com/nexusd/nexusd/broker/internal/service/monitor"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/fleettest"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/diag"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// setup runs one check on a clock of its own.
type setup struct {
	*monitor.Monitor
	db    store.Store
	check monitor.Check
	now   time.Time
	deaf  bool
	heard []string
}

func (s *setup) Wants(string) bool { return !s.deaf }

func (s *setup) Accept(events []event.Event) {
	for _, e := range events {
		s.heard = append(s.heard, e.Text)
	}
}

func newSetup(t *testing.T, c monitor.Check) *setup {
	s := &setup{db: must.Get(badger.Open(t.TempDir(), zerolog.Nop())), check: c, now: time.Now()}
	t.Cleanup(func() { must.Do(s.db.Close()) })
	s.restart()
	return s
}

func (s *setup) restart() {
	bus := event.NewBus(zerolog.Nop())
	bus.Connect(s)
	s.Monitor = must.Get(monitor.Open(s.db, bus, zerolog.Nop(), s.check))
}

// after returns what a look publishes when some time has passed.
func (s *setup) after(d time.Duration) string {
	s.now, s.heard = s.now.Add(d), nil
	s.Look(s.now)
	return strings.Join(s.heard, " ")
}

func TestAConditionIsReportedOnce(t *testing.T) {
	t.Parallel()
	// Each character is a minute. The condition holds (x), is absent (.), or cannot be seen (?). It also holds while
	// the broker restarts (r), or nobody listens (d). A ! marks each event.
	for _, c := range []struct {
		timing        monitor.Check
		minutes, want string
	}{
		{monitor.Check{After: 2 * time.Minute}, "xx.xx.xxxx.xxx", "        !    !"},
		{monitor.Check{After: 2 * time.Minute}, "xxrxxxrxxxx", "    !      "},
		{monitor.Check{After: 2 * time.Minute, Forget: 3 * time.Minute}, "x.x.x..x....xxx", "  !           !"},
		{monitor.Check{}, "??x???x.x", "  !     !"},
		{monitor.Check{Repeat: 3 * time.Minute}, "xxxxrxxx", "!  !  ! "},
		{monitor.Check{}, "ddxxdx", "  !  !"},
	} {
		var state rune
		c.timing.Type = "test"
		c.timing.Find = func(yield func(string, func() event.Event) bool) {
			check.Equal(t, "a look for nobody", state == 'd', false)
			if state == '?' {
				yield("key", nil)
			} else if state != '.' {
				yield("key", func() event.Event { return event.Event{Text: "!"} })
			}
		}
		s := newSetup(t, c.timing)
		var got strings.Builder
		for _, state = range c.minutes {
			if s.deaf = state == 'd'; state == 'r' {
				s.restart()
			}
			fmt.Fprintf(&got, "%1s", s.after(time.Minute))
		}
		check.Equal(t, c.minutes, got.String(), c.want)
	}
}

func TestAThousandConditionsAreAllReportedInParts(t *testing.T) {
	t.Parallel()
	s := newSetup(t, monitor.Check{Type: "test", Find: func(yield func(string, func() event.Event) bool) {
		for i := range 1000 {
			yield(fmt.Sprint(i), func() event.Event { return event.Event{Text: "!"} })
		}
	}})
	var counts []int
	for range 11 {
		counts = append(counts, strings.Count(s.after(time.Second), "!"))
	}
	check.Equal(t, "events by look", fmt.Sprint(counts), "[100 100 100 100 100 100 100 100 100 100 0]")
}

func TestACertificateNearItsEnd(t *testing.T) {
	t.Parallel()
	const day = 24 * time.Hour
	var leaf *x509.Certificate
	endsIn := func(d time.Duration) {
		leaf = &x509.Certificate{NotBefore: time.Now().Add(d - 90*day), NotAfter: time.Now().Add(d)}
	}
	s := newSetup(t, monitor.ExpiringCertificate(func() (*x509.Certificate, diag.CertificateSource) {
		return leaf, diag.FromFiles
	}))
	check.Equal(t, "without one", s.after(0), "")
	endsIn(30 * day)
	check.Equal(t, "a young one", s.after(0), "")
	endsIn(5*day + time.Hour)
	check.Contains(t, s.after(0), "expires in 5 days")
	check.Equal(t, "an hour later", s.after(time.Hour), "")
	check.Contains(t, s.after(day), "expires in")
	endsIn(-day)
	check.Contains(t, s.after(0), "has expired")
}

func TestALowDiskAndThenAFullOne(t *testing.T) {
	t.Parallel()
	space := badger.Space{Threshold: 100 << 20}
	s := newSetup(t, monitor.LowDisk("", func() (badger.Space, error) { return space, nil }))
	for _, step := range []struct {
		free int64
		want string
	}{
		{2 << 30, ""}, {500 << 20, "The broker's disk has only 500 MiB free."}, {2 << 30, ""}, {400 << 20, ""},
		{50 << 20, "The broker's disk has only 50 MiB free, so new data is refused."}, {200 << 20, ""}, {50 << 20, ""},
	} {
		space.Free = step.free
		check.Equal(t, fmt.Sprint(step.free>>20, " MiB"), s.after(time.Minute), step.want)
	}
}

type offlineLink struct{ fleet.Link }

func (offlineLink) Status() fleet.Status { return fleet.Status{} }

func TestNewsOfAPersonalNodeIsPrivateToItsUser(t *testing.T) {
	f := fleettest.New(t, func(*fleet.Node) fleet.Link { return offlineLink{} })
	for name, shared := range map[string]bool{"personal": false, "shared": true} {
		node, _ := f.Add(name, wire.NodeKind)
		must.Do(node.Apply(f.Owner, fleet.Change{Shared: &shared}))
		for _, text := range []string{"before", "after"} {
			tool := fmt.Appendf(nil, `{"name":"t","description":%q,"inputSchema":{"type":"object"}}`, text)
			must.Do(node.Announce(wire.Manifest{Servers: []wire.Server{{Name: "s", Tools: []mcp.Raw{tool}}}}))
		}
	}
	for _, c := range []monitor.Check{monitor.OfflineNodes(f.Fleet, 0), monitor.ChangedTools(f.Fleet)} {
		privateTo, keys := map[string]string{}, map[string]bool{}
		c.Find(func(key string, describe func() event.Event) bool {
			privateTo[describe().Details["node"]], keys[key] = describe().PrivateTo, true
			return true
		})
		check.Equal(t, c.Type, fmt.Sprint(privateTo, len(keys)), "map[personal:user_first shared:] 2")
	}
}
