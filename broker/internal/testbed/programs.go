package testbed

import (
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"

	"github.com/gofrs/flock"

	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// BinDir holds the programs that Build has built. It is on every Machine's PATH, and Main removes it.
var BinDir string

// ModuleRoot returns the folder with go.mod.
var ModuleRoot = sync.OnceValue(func() string {
	goMod := must.Get(exec.Command("go", "env", "GOMOD").Output())
	return filepath.Dir(strings.TrimSpace(string(goMod)))
})

var builds sync.Map // from a package's folder to the function that builds it once

// Build puts the command in a folder of this module into BinDir, and returns its path.
func Build(dir string) string {
	once, _ := builds.LoadOrStore(dir, sync.OnceValue(func() string { return build(dir) }))
	return once.(func() string)()
}

// build copies a program out of Go's build cache, where "go run", unlike "go build", keeps what it links. The test
// packages run side by side, so they take turns: the first compiles the program and the others find it there.
func build(dir string) string {
	watchSource()
	lock := flock.New(filepath.Join(ModuleRoot(), dir), flock.SetFlag(os.O_RDONLY))
	must.Do(lock.Lock())
	defer lock.Close()
	program := filepath.Join(BinDir, filepath.Base(dir))
	cmd := exec.Command("go", "run", "-exec", "cp", "./"+dir, program)
	cmd.Dir = ModuleRoot()
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
	if output, err := cmd.CombinedOutput(); err != nil {
		panic(fmt.Sprintf("%v: %s", err, output))
	}
	return program
}

// watchSource lists the programs' source, so that "go test" reuses no result from before a change to it.
var watchSource = sync.OnceFunc(func() {
	for _, tree := range []string{"agentlink", "broker", "examples", "internal", "plugins", "sdk"} {
		must.Do(filepath.WalkDir(filepath.Join(ModuleRoot(), tree), func(_ string, entry fs.DirEntry, err error) error {
			if err == nil && entry.Name() == "e2e" {
				return fs.SkipDir
			}
			return err
		}))
	}
})

// FixturePlugin builds the program that serves the plugins of package fixture, and returns its path.
func FixturePlugin() string { return Build("broker/internal/testbed/fixture/fixture-plugin") }
