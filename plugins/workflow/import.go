package workflow

import "github.com/nexusd/nexusd/sdk"

func addImportRoute(*sdk.Plugin, *registry) {}
