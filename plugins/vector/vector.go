// Package vector is a bundled plugin.
package vector

import "github.com/nexusd/nexusd/sdk"

// New returns the plugin.
func New() *sdk.Plugin { return sdk.New("vector") }
