// Package shares tests the tools that write and search shares, and the command that copies files.
package shares

import (
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }
