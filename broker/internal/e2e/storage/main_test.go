// Package storage tests the data directory: old formats, backups, imports, the audit log and a full disk.
package storage

import (
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }
