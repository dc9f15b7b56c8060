// Package workflow is a bundled plugin.
package workflow

import "github.com/nexusd/nexusd/sdk"

// New returns the plugin.
func New() *sdk.Plugin { return sdk.New("workflow") }
