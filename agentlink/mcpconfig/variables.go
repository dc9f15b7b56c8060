package mcpconfig

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/internal/home"
	"github.com/nexusd/nexusd/internal/lazyregexp"
)

var (
	// Anything else in braces, such as a script's ${a[0]}, is left as it is.
	variable = lazyregexp.New(`\$\{(?:(env|input):)?([A-Za-z_/][\w.-]*)(:-[^}]*)?\}|\$([A-Za-z_]\w*)`)
	// onlyVariable is a value such as "$KEY" or "Bearer $KEY", which nobody means literally.
	onlyVariable = lazyregexp.New(`^(\w+ )?\$([A-Za-z_]\w*)$`)
	notInName    = lazyregexp.New(`\W`)
)

// expander fills in the variables of one entry, and keeps the first failure.
type expander struct {
	*file
	// own are the entry's variables, once they are known.
	own  map[string]string
	used []string // the environment's variables
	err  error
}

func (x *expander) expand(text string) string { return x.expandIn(text, x.editor == gemini) }

// expandIn fills in ${NAME}, and with bare also $NAME, which stays as it is if NAME is not set.
func (x *expander) expandIn(text string, bare bool) string {
	if x.editor == codex || x.editor == zed {
		return text
	}
	return variable.ReplaceAllStringFunc(text, func(match string) string {
		parts := variable.FindStringSubmatch(match)
		isBare := parts[4] != ""
		if isBare && !bare {
			return match
		}
		value, err := x.lookup(parts[1], parts[2]+parts[4])
		if fallback, ok := strings.CutPrefix(parts[3], ":-"); ok {
			return cmp.Or(value, fallback)
		}
		// Claude Desktop has no variables, so there an unknown one is a shell script's own.
		if err != nil && (isBare || x.editor == claudeDesktop) {
			return match
		}
		x.err = cmp.Or(x.err, err)
		return value
	})
}

func (x *expander) lookup(source, name string) (string, error) {
	switch source + ":" + name {
	case "input:" + name:
		return x.input(name)
	case ":workspaceFolder", ":workspaceRoot":
		return x.folder, nil
	case ":workspaceFolderBasename":
		return filepath.Base(x.folder), nil
	case ":userHome":
		return os.UserHomeDir()
	case ":pathSeparator", ":/":
		return string(filepath.Separator), nil
	}
	if value, ok := x.own[name]; ok && source == "" {
		return value, nil
	}
	return x.fromEnvironment(name)
}

func (x *expander) fromEnvironment(name string) (string, error) {
	x.used = append(x.used, name)
	value, ok := os.LookupEnv(name)
	if !ok {
		return "", fmt.Errorf("it uses the variable %s, which is not set", name)
	}
	return value, nil
}

// input stands in for VS Code's prompt.
func (x *expander) input(id string) (string, error) {
	name := "MCP_INPUT_" + strings.ToUpper(notInName.ReplaceAllString(id, "_"))
	if value, err := x.fromEnvironment(name); err == nil {
		return value, nil
	}
	if value, ok := x.inputDefaults[id]; ok {
		return value, nil
	}
	return "", fmt.Errorf("${input:%s} needs an editor to ask for it; set the variable %s instead", id, name)
}

func (x *expander) expandValues(values map[string]scalar) map[string]string {
	expanded := make(map[string]string, len(values))
	for _, name := range slices.Sorted(maps.Keys(values)) { // in order, so that the same file gives the same Server
		value := string(values[name])
		expanded[name] = x.expandIn(value, x.editor == gemini || onlyVariable.MatchString(value))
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
	return filepath.Join(x.folder, path)
}
