//go:build cluster

package postgres_test

import (
	"testing"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/storetest"
)

func TestContract(t *testing.T) {
	storetest.Run(t, func(tb testing.TB) store.Store { return storetest.NewDatabase(tb).Open(tb) })
}
