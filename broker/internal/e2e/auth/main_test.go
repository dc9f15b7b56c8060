// Package auth tests the owner's account and the OAuth server.
package auth

import (
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }
