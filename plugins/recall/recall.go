// Package recall is a bundled plugin.
package recall

import "github.com/nexusd/nexusd/sdk"

// New returns the plugin.
func New() *sdk.Plugin { return sdk.New("recall") }
