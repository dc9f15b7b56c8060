package e2e

import (
	"go/parser"
	"go/token"
	"io/fs"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

const module = "github.com/nexusd/nexusd/"

func within(path string, trees ...string) bool {
	for _, tree := range trees {
		if path == tree || strings.HasPrefix(path, tree+"/") {
			return true
		}
	}
	return false
}

// layers are the folders of broker/internal, from the lowest up. The commands and the tests are above them all.
var layers = []string{"platform", "core", "routing", "service", "transport", "cli", "testbed", "e2e"}

// layerOf returns a path's index in layers, or -1.
func layerOf(path string) int {
	return slices.IndexFunc(layers, func(layer string) bool { return within(path, "broker/internal/"+layer) })
}

var mayNamePlugins = []string{"broker/cmd/nexusd/main.go", "broker/cmd/nexusd/internal/nexusdock"}

// forbids says which rule file would break by importing target, if any.
func forbids(file, target string) string {
	ours, isOurs := strings.CutPrefix(target, module)
	isTest := strings.HasSuffix(file, "_test.go")
	switch {
	case within(file, "broker/internal") && layerOf(file) < 0:
		return "each package of broker/internal belongs to a layer"
	case isOurs && !isTest && layerOf(file) >= 0 && layerOf(ours) > layerOf(file):
		return "a package imports only its own layer and those below"
	case isOurs && !isTest && within(ours, "broker/internal/testbed") && !within(file, "broker/internal/testbed"):
		return "only tests use the testbed"
	case isOurs && within(file, "broker/internal/platform") && within(ours, "internal/mcp", "internal/wire"):
		return "the platform knows nothing of MCP or the link"
	case isOurs && within(file, "internal") && !within(ours, "internal", "sdk/pluginv1", "sdk/protocol"):
		return "shared code knows neither end"
	case isOurs && within(file, "sdk") && !within(ours, "sdk", "internal"):
		return "sdk knows neither the broker, the node nor a plugin"
	case isOurs && within(file, "plugins") && !within(ours, "sdk", strings.Join(strings.Split(file, "/")[:2], "/")):
		return "a plugin imports only sdk"
	case isOurs && within(file, "agentlink") && !within(ours, "agentlink", "internal"):
		return "agentlink knows neither the broker nor its plugins"
	case isOurs && within(ours, "plugins") && !within(file, "plugins") && !within(file, mayNamePlugins...):
		return "only the list of bundled plugins and the import from NexusDock name plugins"
	case within(target, "github.com/dgraph-io/badger") &&
		!within(file, "broker/internal/platform/store/badger", "broker/internal/platform/store/storetest"):
		return "only store/badger, and the tests' view into it, import badger"
	case within(target, "github.com/caddyserver/certmagic") && !within(file, "broker/internal/transport/edge"):
		return "only edge imports certmagic"
	case within(target, "github.com/modelcontextprotocol/go-sdk") &&
		!isTest && !within(file, "broker/internal/testbed", "scripts/internal/peers"):
		return "go-sdk is the tests' independent peer"
	case !isTest && within(file, "broker/internal/transport/mcpserver") &&
		within(ours, "broker/internal/core/fleet", "broker/internal/core/link"):
		return "the MCP server reaches nodes only through the routing layer"
	case within(target, "go.opentelemetry.io") && !within(file, "broker"):
		return "only the broker links OpenTelemetry, so that agentlink and plugins stay small"
	case target == "C":
		return "there is no cgo"
	}
	return ""
}

func TestImportsRunOneWay(t *testing.T) {
	for file, target := range map[string]string{
		"agentlink/a.go":                    "broker",
		"broker/internal/core/fleet/a.go":   "broker/internal/routing/call",
		"broker/internal/platform/web/a.go": "internal/mcp",
		"broker/internal/stray/a.go":        "internal/fault",
		"broker/cmd/nexusd/commands.go":     "plugins/recall",
		"broker/routes.go":                  "broker/internal/testbed",
	} {
		check.Equal(t, file+" may not import "+target, forbids(file, module+target) != "", true)
	}
	files := 0
	must.Do(filepath.WalkDir(testbed.ModuleRoot(), func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, ".go") {
			return err
		}
		files++
		file := filepath.ToSlash(must.Get(filepath.Rel(testbed.ModuleRoot(), path)))
		for _, spec := range must.Get(parser.ParseFile(token.NewFileSet(), path, nil, parser.ImportsOnly)).Imports {
			if rule := forbids(file, must.Get(strconv.Unquote(spec.Path.Value))); rule != "" {
				t.Errorf("%s imports %s, but %s", file, spec.Path.Value, rule)
			}
		}
		return nil
	}))
	check.Equal(t, "the source was found", files > 50, true)
}
