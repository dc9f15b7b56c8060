// Package servers tests the MCP servers that nodes attach, and their own endpoints.
package servers

import (
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }
