// Package bundled tests the bundled plugins inside the real nexusd.
package bundled

import (
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }
