//go:build cluster

package session

import (
	"math/rand/v2"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/platform/store/postgres"
	"github.com/nexusd/nexusd/broker/internal/platform/store/storetest"
	"github.com/nexusd/nexusd/internal/mcp"
)

func TestNoDeletedSessionComesBackOnBrokersThatLagBehind(t *testing.T) {
	const limit = 8
	database, random := storetest.NewDatabase(t), rand.New(rand.NewPCG(5, 6))
	callers := []*authn.Principal{{ID: "a"}, {ID: "b"}}
	var stores []*postgres.Store
	var tables []*Table
	for i := range 3 {
		stores = append(stores, database.Open(t))
		tables = append(tables, orPanic(Open(stores[i], nil, ownShare)))
		tables[i].deleted.limit = limit
	}
	var deleted []*Session
	for step := range 80 {
		begun := tables[random.IntN(3)].Begin(callers[random.IntN(2)], mcp.March2025, nil)
		orPanic(0, tables[random.IntN(3)].Delete(begun))
		deleted = append(deleted, begun)

		at := random.IntN(3)
		orPanic(0, stores[at].CatchUp(t.Context(), 0))
		for _, one := range deleted {
			if tables[at].Find(one.Caller, one.ID) != nil {
				t.Fatalf("step %d: the deleted session %s works on broker %d", step, one.Tag, at)
			}
		}
		if keys := countKeys(t, stores[at], deletedKeyPrefix); keys > 2*limit+len(callers) {
			t.Fatalf("step %d: %d keys", step, keys)
		}
	}
}
