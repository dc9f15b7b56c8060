// Package limits tests size limits, the memory budget and fair shares, also against faulty nodes.
package limits

import (
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
)

func TestMain(m *testing.M) {
	testbed.FixRoutes()
	testbed.Main(m)
}
