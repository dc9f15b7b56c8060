//go:build linux

package stack

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/nexusd/nexusd/internal/testservers"
	"github.com/nexusd/nexusd/scripts/internal/netem"
	"github.com/nexusd/nexusd/scripts/internal/proc"
)

const clusterSize = 3

// Cluster is three brokers on PostgreSQL, behind HAProxy. It needs a network that is not emulated.
type Cluster struct {
	// Broker has the balancer's address and no process. Its commands go to the first member.
	*Broker
	// Members have clients that bypass the balancer.
	Members  []*Broker
	Database *testservers.Postgres
	Balancer *testservers.HAProxy
}

// StartCluster starts brokers whose settings are the defaults, but for flags, and waits until all are ready. With
// ownTLS they serve TLS themselves, as a single broker does.
func (e *Env) StartCluster(ctx context.Context, ownTLS bool, flags ...string) (c *Cluster, err error) {
	c = &Cluster{}
	if c.Database, err = testservers.StartPostgres(testservers.PostgresOptions{Fsync: true}); err != nil {
		return nil, err
	}
	e.servers = append(e.servers, c.Database)
	front := e.target(fmt.Sprint(netem.Loopback, ":", testservers.FreePort()))
	c.Broker = &Broker{Env: e, APIToken: rand.Text() + rand.Text(), caFile: e.Path("balancer.pem"), target: front}
	for i := range clusterSize {
		member, err := e.newBroker(fmt.Sprint(dataDir, i), c.APIToken, append([]string{
			"--public-url", c.Endpoint(), "--trusted-proxies", netem.Loopback, "--database-url", c.Database.URL,
			"--peer-url", fmt.Sprint("https://", netem.Loopback, ":", testservers.FreePort()),
			"--sealing-key-file", e.Path("sealing.key"),
		}, flags...))
		if err != nil {
			return nil, err
		}
		// A port that the system has picked could go to someone else while its broker is down.
		member.target.Address = fmt.Sprint(netem.Loopback, ":", testservers.FreePort())
		if !ownTLS {
			member.plain, member.caFile = true, c.caFile
		}
		if err := member.Start(); err != nil {
			return nil, err
		}
		c.Members = append(c.Members, member)
	}
	c.dataDir = c.Members[0].dataDir
	if err := c.startBalancer(); err != nil {
		return nil, err
	}
	token, err := c.createToken(ctx)
	for _, b := range append(slices.Clone(c.Members), c.Broker) {
		err = cmp.Or(err, b.makeClients(token))
	}
	return c, err
}

func (c *Cluster) startBalancer() error {
	certificate, err := selfSigned(netem.Loopback)
	if err := cmp.Or(err, c.Env.write("balancer.pem", certificate)); err != nil {
		return err
	}
	options := testservers.HAProxyOptions{
		Address: c.target.Address, PEM: []byte(certificate), BrokersUseTLS: !c.Members[0].plain, Connections: 8000,
	}
	for _, member := range c.Members {
		options.Brokers = append(options.Brokers, member.target.Address)
	}
	if c.Balancer, err = testservers.StartHAProxy(options); err != nil {
		return err
	}
	c.Env.servers = append(c.Env.servers, c.Balancer)
	return cmp.Or(c.Balancer.AwaitReady(clusterSize), c.Env.Check())
}

// AwaitOnline waits until every member is ready, and lists so many nodes as online.
func (c *Cluster) AwaitOnline(ctx context.Context, count int) error {
	for _, member := range c.Members {
		err := c.Env.Await(ctx, "the nodes to be online", fleetTimeout, func() error {
			var list struct{ Nodes []struct{ Online bool } }
			err := cmp.Or(member.Client(0).Do(ctx, http.MethodGet, "/readyz", "").Err(),
				member.Client(0).Do(ctx, http.MethodGet, "/v1/nodes", "").Decode(&list))
			online := len(slices.DeleteFunc(list.Nodes, func(n struct{ Online bool }) bool { return !n.Online }))
			if err == nil && online != count {
				err = fmt.Errorf("%d of %d are", online, count)
			}
			return err
		})
		if err != nil {
			return err
		}
	}
	return c.Balancer.AwaitReady(clusterSize)
}

// OnlyTo has the balancer send all that is new to one member, while work runs.
func (c *Cluster) OnlyTo(member int, work func() error) (err error) {
	setOthers := func(state string) {
		for i := range c.Members {
			if i != member {
				_, failure := c.Balancer.Command(fmt.Sprintf("set server nexusd/broker%d state %s", i, state))
				err = cmp.Or(err, failure)
			}
		}
	}
	setOthers("drain")
	err = cmp.Or(err, work())
	setOthers("ready")
	return err
}

// Grow pairs and links idle nodes through the balancer, and waits for them. Call it once.
func (c *Cluster) Grow(ctx context.Context, count int) error {
	_, err := c.TimeLinks(ctx, count, func() error {
		group := NodeGroup{Name: "idle", Count: count, Transport: "tcp", Endpoint: c.Endpoint()}
		_, err := c.StartNodeGroup(nodeGroupRole, group)
		return err
	})
	return err
}

// TimeLinks is that of a Broker, for all members together.
func (c *Cluster) TimeLinks(ctx context.Context, count int, cause func() error) (time.Duration, error) {
	return c.Env.timeLinks(ctx, c.Members, count, cause)
}

// CPU is the time so far of the brokers with their plugins, and that of the database.
func (c *Cluster) CPU() (brokers, database time.Duration) {
	for _, member := range c.Members {
		brokers += proc.CPUOf(member.Process.PID())
	}
	return brokers, proc.CPUOf(c.Database.PID())
}

// DatabaseUse returns the number of commits so far, and the bytes of the table of records.
func (c *Cluster) DatabaseUse(ctx context.Context) (commits, size float64, err error) {
	conn, err := pgx.Connect(ctx, c.Database.URL)
	if err != nil {
		return 0, 0, err
	}
	defer conn.Close(ctx)
	const query = "select revision::float8, pg_total_relation_size('nexusd_records')::float8 from nexusd_head"
	err = conn.QueryRow(ctx, query).Scan(&commits, &size)
	return commits, size, err
}
