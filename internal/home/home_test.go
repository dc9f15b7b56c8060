package home

import (
	"fmt"
	"io/fs"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

func TestOnlyMacOSPrivacyControlsAreExplained(t *testing.T) {
	for _, system := range []string{"darwin", "linux"} {
		for _, cause := range []syscall.Errno{syscall.EPERM, syscall.EACCES} {
			text := fmt.Sprint(explainDenial(system, &fs.PathError{Op: "open", Path: "Documents", Err: cause}))
			if strings.Contains(text, "Full Disk Access") != (system == "darwin" && cause == syscall.EPERM) {
				t.Errorf("on %s: %s", system, text)
			}
		}
	}
}

func TestTheHomeFolderCanBeAnotherAccounts(t *testing.T) {
	t.Setenv("HOME", t.TempDir())
	other := t.TempDir()
	if err := Set(other); err != nil || Expand("~/a") != filepath.Join(other, "a") {
		t.Errorf("%s, %v", Expand("~/a"), err)
	}
	if name := variable("windows"); name != "USERPROFILE" {
		t.Errorf("Windows does not read %s", name)
	}
}
