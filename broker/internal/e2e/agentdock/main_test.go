// Package agentdock tests AgentDock nodes, and their callbacks to the bundled plugins.
package agentdock

import (
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }
