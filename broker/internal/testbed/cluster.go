package testbed

import (
	"fmt"
	"testing"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/store/postgres"
	"github.com/nexusd/nexusd/broker/internal/platform/store/storetest"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// NewCluster starts brokers that share a new PostgreSQL database, so its tests need the build tag "cluster". They serve
// plain HTTP, and each has its own URL, at which a test reaches just that one. Their public URL is the first one's, and
// their clients have the same token.
func NewCluster(t *testing.T, count int, changes ...func(*broker.Config)) (brokers []*Broker) {
	t.Helper()
	db := storetest.NewDatabase(t)
	publicURL := ""
	join := func(c *broker.Config) {
		if publicURL == "" {
			publicURL = "http://" + c.Listen
		}
		c.SelfSigned, c.PublicURL = false, publicURL
		c.Cluster = broker.Cluster{DatabaseURL: db.URL, SealingKeyFile: db.KeyFile, PeerURL: newPeerURL()}
	}
	for range count {
		brokers = append(brokers, startBroker(t, false, append([]func(*broker.Config){join}, changes...)...))
	}
	token := brokers[0].NamedToken("everything").Token
	for _, b := range brokers {
		b.Token = token
		b.Get("/healthz") // it answers once the others know that it is ready
	}
	return brokers
}

func newPeerURL() string { return fmt.Sprint("https://127.0.0.1:", FreePort()) }

// Member is a member of a cluster that is no broker, for the tests of one package.
type Member struct {
	Store   *postgres.Store
	Cluster *cluster.Cluster
}

// NewMembers joins members that are ready to a new database. They leave when the test ends.
func NewMembers(t *testing.T, count int) (members []Member) {
	t.Helper()
	db := storetest.NewDatabase(t)
	for i := range count {
		s := db.Open(t)
		log := zerolog.New(check.NewTranscript(t, fmt.Sprint("member ", i+1)))
		c := must.Get(cluster.Join(cluster.Options{Store: s, URL: newPeerURL(), Silence: 10 * time.Second, Log: log}))
		t.Cleanup(c.Leave)
		c.SetState(cluster.Ready)
		members = append(members, Member{s, c})
	}
	return members
}
