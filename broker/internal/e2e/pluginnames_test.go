package e2e

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// eachString calls visit with every string literal of the code below these folders, tests aside.
func eachString(visit func(file, text string), dirs ...string) {
	root := testbed.ModuleRoot()
	for _, dir := range dirs {
		must.Do(fs.WalkDir(os.DirFS(root), dir, func(file string, _ fs.DirEntry, err error) error {
			if err != nil || !strings.HasSuffix(file, ".go") || strings.HasSuffix(file, "_test.go") {
				return err
			}
			parsed := must.Get(parser.ParseFile(token.NewFileSet(), filepath.Join(root, file), nil, 0))
			for node := range ast.Preorder(parsed) {
				if literal, ok := node.(*ast.BasicLit); ok && literal.Kind == token.STRING {
					visit(file, must.Get(strconv.Unquote(literal.Value)))
				}
			}
			return nil
		}))
	}
}

// TestImportsRunOneWay keeps the plugins' packages out of the command line. This keeps out their names and routes,
// by which a command could do without the package. Help may still use a permission as an example.
func TestTheCommandLineNamesNoPlugin(t *testing.T) {
	var names []string
	for _, entry := range must.Get(os.ReadDir(filepath.Join(testbed.ModuleRoot(), "plugins"))) {
		names = append(names, entry.Name())
	}
	eachString(func(_, text string) {
		if route := regexp.MustCompile(`^(?:[A-Z]+ )?/v1/([a-z-]+)`).FindStringSubmatch(text); route != nil {
			names = append(names, route[1])
		}
	}, "plugins")
	name := "(" + strings.Join(names, "|") + ")"
	naming := regexp.MustCompile(`^` + name + `$|/v1/` + name + `\b`)
	for _, text := range []string{"recall", "notify", "GET /v1/chat/threads", "/v1/vault"} {
		check.Equal(t, text+" is noticed", naming.MatchString(text), true)
	}
	found := 0
	eachString(func(file, text string) {
		found++
		if naming.MatchString(text) && !within(file, mayNamePlugins...) {
			t.Errorf("%s names a plugin in %q; let the plugin declare a command instead", file, text)
		}
	}, "broker/cmd", "broker/internal/cli", "internal/cliutil", "internal/plugincmd")
	check.Equal(t, "the source was found", found > 500, true)
}
