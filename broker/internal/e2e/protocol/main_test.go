// Package protocol tests the /mcp endpoint: each MCP revision, the merged tool list and the fleet tools.
package protocol

import (
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }
