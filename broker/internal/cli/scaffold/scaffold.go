// Package scaffold writes the project of a new plugin.
package scaffold

import (
	"bytes"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"strings"
	"text/template"

	"github.com/nexusd/nexusd/broker/internal/service/pluginhost/folder"
	"github.com/nexusd/nexusd/internal/hostcore"
)

// The languages.
const (
	Go     = "go"
	Python = "python"
)

const module = "github.com/nexusd/nexusd"

// A template's name is its file's, with .tmpl, which keeps the Go tools away from it.
//
//go:embed all:templates
var templates embed.FS

// Project is what Write has written.
type Project struct {
	// Name is the plugin's, and its folder's.
	Name     string `json:"name"`
	Language string `json:"language"`
	// Checkout is the copy of Nexusd's source in which the project finds the SDK.
	Checkout string `json:"checkout"`
	// Steps are the commands that test, install and call the plugin, in its folder.
	Steps []string `json:"steps"`
}

// Write makes the folder name in the working directory. An empty checkout is looked for.
func Write(name, language, checkout string) (Project, error) {
	if !hostcore.ValidName(name) {
		return Project{}, fmt.Errorf("the name %q must be a small letter and up to 31 more, digits or hyphens", name)
	}
	tool := strings.ReplaceAll(name, "-", "_") + "_greet"
	steps := map[string][]string{
		Go: {"go test", "go build -o plugin", "nexusd plugin install ./plugin"},
		Python: {
			"python3 -m pip install --upgrade --target lib -r requirements.txt", "PYTHONPATH=lib python3 -m unittest",
			"nexusd plugin install .",
		},
	}[language]
	if steps == nil {
		return Project{}, fmt.Errorf("--lang must be %s or %s, not %q", Go, Python, language)
	}
	checkout, err := findCheckout(checkout)
	if err != nil {
		return Project{}, err
	}
	steps = append(steps, fmt.Sprintf(`nexusd call %s '{"name": "Ada"}'`, tool), "nexusd plugin logs "+name)
	project := Project{name, language, checkout, steps}
	files, err := project.files(tool)
	if err != nil {
		return Project{}, err
	}
	return project, writeFolder(name, files)
}

// findCheckout is needed because neither SDK is in a package registry.
func findCheckout(named string) (string, error) {
	if named != "" {
		if !isCheckout(named) {
			return "", fmt.Errorf("%s is not the top folder of Nexusd's source", named)
		}
		return filepath.Abs(named)
	}
	working, _ := os.Getwd()             // each of these may be unknown
	program, _ := os.Executable()        // as after "go build"
	_, source, _, _ := runtime.Caller(0) // as after "go install", without -trimpath
	for _, dir := range []string{working, program, source} {
		for ; filepath.IsAbs(dir) && dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
			if isCheckout(dir) {
				return dir, nil
			}
		}
	}
	return "", errors.New(`the SDK is part of Nexusd's source; get that with "git clone https://` + module +
		`", and name its folder with --checkout`)
}

func isCheckout(dir string) bool {
	goMod, err := os.ReadFile(filepath.Join(dir, "go.mod"))
	return err == nil && bytes.HasPrefix(goMod, []byte("module "+module+"\n"))
}

func (p Project) files(tool string) (map[string][]byte, error) {
	set, err := template.ParseFS(templates, "templates/*.tmpl", path.Join("templates", p.Language, "*.tmpl"))
	if err != nil {
		return nil, err
	}
	sdkURL := url.URL{Scheme: "file", Path: path.Join(p.Checkout, "sdk", Python)}
	data := map[string]any{"Project": p, "Tool": tool, "Module": module, "PythonSDK": sdkURL.String()}
	files := map[string][]byte{}
	for _, file := range set.Templates() {
		var content bytes.Buffer
		if err := file.Execute(&content, data); err != nil {
			return nil, err
		}
		files[strings.TrimSuffix(file.Name(), ".tmpl")] = content.Bytes()
	}
	if p.Language == Go {
		err = p.addGoModule(files)
	}
	return files, err
}

// addGoModule starts from the checkout's requirements and checksums, so that the project builds with no step before.
func (p Project) addGoModule(files map[string][]byte) error {
	theirs, err := os.ReadFile(filepath.Join(p.Checkout, "go.mod"))
	if err != nil {
		return err
	}
	goMod := fmt.Appendf(nil, "module example.com/%s\n", p.Name)
	for line := range bytes.Lines(theirs) {
		if !bytes.HasPrefix(line, []byte("module ")) && !bytes.HasPrefix(line, []byte("tool ")) {
			goMod = append(goMod, line...)
		}
	}
	files["go.mod"] = fmt.Appendf(bytes.TrimSpace(goMod), "\n\nrequire %[1]s v0.0.0\n\nreplace %[1]s => %q\n",
		module, p.Checkout)
	files["go.sum"], err = os.ReadFile(filepath.Join(p.Checkout, "go.sum"))
	return err
}

func writeFolder(dir string, files map[string][]byte) error {
	if err := os.Mkdir(dir, 0o777); errors.Is(err, fs.ErrExist) { //nolint:gosec // source, for the umask to narrow
		return fmt.Errorf("%s already exists; choose another name, or run this in another folder", dir)
	} else if err != nil {
		return err
	}
	for name, content := range files {
		mode := fs.FileMode(0o666)
		if name == folder.Launcher {
			mode = 0o777
		}
		if err := os.WriteFile(filepath.Join(dir, name), content, mode); err != nil {
			return errors.Join(err, os.RemoveAll(dir))
		}
	}
	return nil
}
