// Package notes is a bundled plugin.
package notes

import "github.com/nexusd/nexusd/sdk"

// New returns the plugin.
func New() *sdk.Plugin { return sdk.New("notes") }
