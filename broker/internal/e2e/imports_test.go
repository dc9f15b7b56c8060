package e2e

import (
	"go/parser"
	"go/token"
	"io/fs"
	"path/filepath"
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

// forbids says which rule file would break by importing target, if any.
func forbids(file, target string) string {
	ours, isOurs := strings.CutPrefix(target, module)
	isTest := strings.HasSuffix(file, "_test.go")
	switch {
	case isOurs && within(file, "internal") && !within(ours, "internal", "sdk/pluginv1", "sdk/protocol"):
		return "shared code knows neither end"
	case isOurs && within(file, "sdk") && !within(ours, "sdk", "internal"):
		return "sdk knows neither the broker, the node nor a plugin"
	case isOurs && within(file, "plugins") && !within(ours, "sdk", strings.Join(strings.Split(file, "/")[:2], "/")):
		return "a plugin imports only sdk"
	case isOurs && within(file, "agentlink") && !within(ours, "agentlink", "internal"):
		return "agentlink knows neither the broker nor its plugins"
	case isOurs && within(ours, "plugins") && !within(file, "plugins", "broker/cmd/nexusd"):
		return "only the nexusd command names plugins"
	case within(target, "github.com/dgraph-io/badger") &&
		!within(file, "broker/internal/platform/store/badger", "broker/internal/platform/store/storetest"):
		return "only store/badger, and the tests' view into it, import badger"
	case within(target, "github.com/caddyserver/certmagic") && !within(file, "broker/internal/transport/edge"):
		return "only edge imports certmagic"
	case within(target, "github.com/modelcontextprotocol/go-sdk") && !isTest && !within(file, "broker/internal/testbed"):
		return "go-sdk is the tests' independent peer"
	case within(file, "broker/internal/transport/mcpserver") &&
		within(ours, "broker/internal/core/fleet", "broker/internal/core/link"):
		return "the gateway reaches nodes only through tools"
	case target == "C":
		return "there is no cgo"
	}
	return ""
}

func TestImportsRunOneWay(t *testing.T) {
	check.Equal(t, "the rules can fail", forbids("agentlink/a.go", module+"broker") != "", true)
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
