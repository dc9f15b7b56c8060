package testbed

import "github.com/nexusd/nexusd/internal/testservers"

// FreePort returns a port that no other test gets, for a listener whose address must be known before it exists.
func FreePort() int { return testservers.FreePort() }
