// Package access tests what tokens and grants may see and do: scopes, approvals, and which credential opens which
// route.
package access

import (
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
)

func TestMain(m *testing.M) {
	testbed.CheapenPasswords()
	testbed.Main(m)
}
