// Package operations tests installing and running the programs: commands, TLS, proxies, diagnosis and metrics.
package operations

import (
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }
