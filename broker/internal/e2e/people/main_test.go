// Package people tests a broker that has several users.
package people

import (
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
)

func TestMain(m *testing.M) {
	testbed.CheapenPasswords()
	testbed.Main(m)
}
