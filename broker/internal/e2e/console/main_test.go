// Package console tests the web console, over HTTP and in a browser.
package console

import (
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
)

func TestMain(m *testing.M) {
	testbed.CheapenPasswords()
	testbed.Main(m)
}
