package servers

import (
	"errors"
	"os"
	"path/filepath"
	"regexp"
)

// pinFiles has, for each environment, the file that pins its packages and the form of a pin.
var pinFiles = map[string]struct {
	path string
	pin  *regexp.Regexp
}{
	"js":      {"js/package.json", regexp.MustCompile(`"(\S+)": "(\d\S*)"`)},
	"current": {"python/current.txt", pythonPin},
	"old":     {"python/old.txt", pythonPin},
	"rust":    {"rust/Cargo.lock", regexp.MustCompile(`name = "(\S+)"\nversion = "(\S+)"`)},
}

var pythonPin = regexp.MustCompile(`(\S+)==(\S+)`)

// Pins has the version of each installed package, by environment (js, current, old or rust) and name.
type Pins map[[2]string]string

// Describe returns a package's name and version.
func (p Pins) Describe(environment, name string) string {
	return "`" + name + "` " + p[[2]string{environment, name}]
}

// Pins reads the lock files.
func (l Layout) Pins() (pins Pins, failures error) {
	pins = Pins{}
	for environment, file := range pinFiles {
		text, err := os.ReadFile(filepath.Join(l.Installed, file.path))
		failures = errors.Join(failures, err)
		for _, match := range file.pin.FindAllStringSubmatch(string(text), -1) {
			pins[[2]string{environment, match[1]}] = match[2]
		}
	}
	return pins, failures
}
