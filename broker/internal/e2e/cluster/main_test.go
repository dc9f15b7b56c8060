//go:build cluster

// Package cluster tests several brokers on one PostgreSQL database. scripts/cluster runs it.
package cluster

import (
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func TestABrokerKeepsItsDataInPostgreSQL(t *testing.T) {
	t.Parallel()
	b := testbed.NewCluster(t, 3)[0]
	b.NewNode("n", testbed.WithTools(mock.Echo))
	b.Restart()
	check.Equal(t, "the answer", b.Call("echo", `{"node_id":"n","a":1}`).Text(t), `{"a":1}`)
}
