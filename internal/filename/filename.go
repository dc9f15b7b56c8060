// Package filename has the rules for the names and permissions of files that move between operating systems.
package filename

import (
	"errors"
	"fmt"
	"io/fs"
	"runtime"
	"strings"

	"github.com/nexusd/nexusd/internal/lazyregexp"
)

var (
	// Windows opens a device for these, whatever extension follows.
	device = lazyregexp.New(`(?i)^(CON|PRN|AUX|NUL|CONIN\$|CONOUT\$|(COM|LPT)[0-9¹²³]) *(\.|$)`)
	// A short name, such as SSH~1, is a second name for a file whose own is another.
	short = lazyregexp.New(`^[^. ]{1,6}~[0-9]{1,6}(\.[^.]{1,3})?$`)
)

// Check returns nil if name is one step of a path, which this system will store as it is written.
func Check(name string) error { return checkOn(runtime.GOOS, name) }

func checkOn(system, name string) error {
	switch {
	case name == "" || name == "." || name == ".." || strings.ContainsAny(name, "/\x00"):
		return fmt.Errorf("%q is not a file name", name)
	case system != "windows":
		return nil
	case strings.ContainsAny(name, `\:*?"<>|`) || strings.ContainsFunc(name, func(r rune) bool { return r < ' ' }):
		return errors.New(`a name on Windows cannot hold a control character or any of \ : * ? " < > |`)
	case strings.HasSuffix(name, ".") || strings.HasSuffix(name, " "):
		return errors.New("a name on Windows cannot end in a dot or a space")
	case device.MatchString(name):
		return fmt.Errorf("Windows reserves the name %q for a device", name) //nolint:staticcheck // a proper name
	case short.MatchString(name):
		return fmt.Errorf("%q may be Windows' short name for another file; use the full name", name)
	}
	return nil
}

// Permissions returns the bits that a file's copy gets elsewhere. Go reports a file of Windows as writable by all.
func Permissions(info fs.FileInfo) fs.FileMode {
	if runtime.GOOS == "windows" {
		return info.Mode().Perm() &^ 0o022
	}
	return info.Mode().Perm()
}
