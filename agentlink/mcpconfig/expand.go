package mcpconfig

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/nexusd/nexusd/internal/home"
)

// Anything else in braces, such as a script's ${a[0]}, is left as it is.
var variable = regexp.MustCompile(`\$\{(?:(env|input):)?([A-Za-z_/][\w.-]*)(:-[^}]*)?\}`)

// expander fills in the ${...} variables of the editors, and keeps the first failure.
type expander struct {
	workspace string
	used      []string // the environment's variables
	err       error
}

func (x *expander) expand(text string) string {
	return variable.ReplaceAllStringFunc(text, func(match string) string {
		parts := variable.FindStringSubmatch(match)
		value, err := x.lookup(parts[1], parts[2])
		if fallback, ok := strings.CutPrefix(parts[3], ":-"); ok {
			return cmp.Or(value, fallback)
		}
		x.err = cmp.Or(x.err, err)
		return value
	})
}

func (x *expander) lookup(source, name string) (string, error) {
	switch source + ":" + name {
	case "input:" + name:
		return "", fmt.Errorf("${input:%s} needs an editor to ask for it; set a variable and write ${env:NAME}", name)
	case ":workspaceFolder":
		return x.workspace, nil
	case ":workspaceFolderBasename":
		return filepath.Base(x.workspace), nil
	case ":userHome":
		return os.UserHomeDir()
	case ":pathSeparator", ":/":
		return string(filepath.Separator), nil
	}
	x.used = append(x.used, name)
	value, ok := os.LookupEnv(name)
	if !ok {
		return "", fmt.Errorf("it uses the variable %s, which is not set", name)
	}
	return value, nil
}

func (x *expander) expandValues(values map[string]scalar) map[string]string {
	expanded := make(map[string]string, len(values))
	for name, value := range values {
		expanded[name] = x.expand(string(value))
	}
	return expanded
}

// withHome spells a leading ~ as the variable that it stands for.
func withHome(path string) string {
	if rest, found := home.Cut(path); found {
		return "${userHome}" + rest
	}
	return path
}

// expandPath also makes a relative path start from the workspace.
func (x *expander) expandPath(path string) string {
	path = x.expand(withHome(path))
	if path == "" || filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(x.workspace, path)
}
