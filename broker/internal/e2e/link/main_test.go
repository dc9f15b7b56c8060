// Package link tests the link between node and broker, and the calls and downloads that cross it while it breaks.
package link

import (
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }
