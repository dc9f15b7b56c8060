//go:build cluster

package cluster

import (
	"context"
	"crypto/rand"
	"fmt"
	"net/url"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/postgres"
	"github.com/nexusd/nexusd/broker/internal/platform/store/storetest"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// fleetPart is a member that has a fleet and an audit log, but no links, so that a test speaks for its nodes.
type fleetPart struct {
	*fleet.Fleet
	db      *postgres.Store
	cluster *cluster.Cluster
	audit   *audit.Log
	owner   *authn.Principal
	stop    func()
	// moved has the ids of the nodes that have linked to another member.
	moved sync.Map
}

type fleetSetup struct {
	db        storetest.Database
	dataDir   string
	retention audit.Retention
	// wrap, if set, stands between the audit log and the store.
	wrap func(store.Store) store.Store
}

func newFleetSetup(tb testing.TB) fleetSetup {
	retention := audit.Retention{Age: time.Hour, Bytes: 1 << 30, ManagementBytes: 1 << 30}
	return fleetSetup{db: storetest.NewDatabase(tb), dataDir: tb.TempDir(), retention: retention}
}

// throughRelay returns the setup of members that the relay can cut off from the database.
func (s fleetSetup) throughRelay(t *testing.T) (fleetSetup, *testbed.Relay) {
	address := must.Get(url.Parse(s.db.URL))
	relay := testbed.NewRelayTo(t, address.Host)
	address.Host = strings.TrimPrefix(relay.URL, "https://")
	s.db.URL = address.String()
	return s, relay
}

type absentLink struct{ fleet.Link }

func (absentLink) Drop(*fault.Error)    {}
func (absentLink) Status() fleet.Status { return fleet.Status{} }

// fleetMember reaches every shared node, so her tools must give way to theirs.
var fleetMember = authz.User{ID: "user_ada", Name: "ada", Role: authz.Member}

func (s fleetSetup) start(tb testing.TB) *fleetPart {
	p := &fleetPart{db: must.Get(postgres.Open(s.db.URL, s.db.KeyFile))}
	p.cluster = must.Get(cluster.Join(cluster.Options{
		Store: p.db, URL: fmt.Sprint("https://127.0.0.1:", testbed.FreePort()), Silence: time.Minute,
	}))
	var logged store.Store = p.db
	if s.wrap != nil {
		logged = s.wrap(logged)
	}
	p.audit = must.Get(audit.Join(logged, p.cluster, s.dataDir, s.retention, zerolog.Nop()))
	users := must.Get(authn.OpenShared(p.db, p.cluster, p.audit, ""))
	member := fleetMember
	member.Reach.AllNodes = true
	users.SetUser(member)
	p.owner = users.Local()
	p.Fleet = must.Get(fleet.Open(fleet.Options{
		Store: p.db, Cluster: p.cluster, Audit: p.audit, Users: users, PairingTTL: time.Hour,
		Catalog: &catalog.Catalog{MaxTools: 100, HoldChanged: true},
		Mark: func(id string) func() bool {
			return func() bool {
				_, moved := p.moved.Load(id)
				return moved
			}
		},
		NewLink: func(*fleet.Node) fleet.Link { return absentLink{} },
	}))
	p.SetPerUserPlugins(nil)
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { p.Run(ctx) })
	p.cluster.SetState(cluster.Ready)
	p.stop = sync.OnceFunc(func() {
		cancel()
		running.Wait()
		p.audit.Close()
		p.cluster.Leave()
		must.Do(p.db.Close())
	})
	tb.Cleanup(p.stop)
	return p
}

func (s fleetSetup) startThree(tb testing.TB) []*fleetPart {
	return []*fleetPart{s.start(tb), s.start(tb), s.start(tb)}
}

func (p *fleetPart) code(user authz.User) string {
	code, _, err := p.NewPairingCode(p.owner, user, nil)
	return must.Get(code, err)
}

// pair returns the node's id.
func (p *fleetPart) pair(code, name string) (string, error) {
	node, _, err := p.Pair(wire.PairRequest{Code: code, Name: name, DeviceID: rand.Text(), Kind: wire.NodeKind})
	if err != nil {
		return "", err
	}
	return node.ID, nil
}

// view is all that the member shows of its nodes.
func (p *fleetPart) view() string {
	var text strings.Builder
	for _, node := range p.Nodes() {
		fmt.Fprintf(&text, "%s %s %s\n", mcp.Encode(node.Info()), node.Stamp(), node.Offer().Bindings())
	}
	return text.String()
}

func serverWith(name, program, description string, tools ...string) wire.Server {
	server := wire.Server{Name: name, Status: wire.ServerReady, Info: mcp.Encode(map[string]string{"name": program})}
	for _, tool := range tools {
		server.Tools = append(server.Tools,
			fmt.Appendf(nil, `{"name":%q,"description":%q,"inputSchema":{"type":"object"}}`, tool, description))
	}
	return server
}

func manifestWith(servers ...wire.Server) wire.Manifest {
	return wire.Manifest{Version: "1", Servers: servers}
}
