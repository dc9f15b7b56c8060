package badger_test

import (
	"testing"

	"github.com/nexusd/nexusd/broker/internal/platform/store/storetest"
)

func TestContract(t *testing.T) { storetest.Run(t, storetest.New) }
