// Package plugins tests the plugin host and its contract, with the fixture plugin.
package plugins

import (
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
)

func TestMain(m *testing.M) {
	testbed.CheapenPasswords()
	testbed.Main(m)
}
