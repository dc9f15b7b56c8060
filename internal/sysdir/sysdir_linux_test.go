package sysdir

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestOnlyItsOwnUserRunsOnAServicesFolder(t *testing.T) {
	parent := t.TempDir()
	none := in(parent, "nexusd")
	if none.Reachable() || none.Owns(parent) || none.Owns("") || none.DropPrivileges(parent) != nil {
		t.Fatalf("a machine without the service has %+v", none)
	}
	dir, link := filepath.Join(parent, "nexusd"), filepath.Join(parent, "link")
	if os.Mkdir(dir, 0o700) != nil || os.Symlink(dir, link) != nil {
		t.Fatal("cannot make the folder")
	}
	service := in(parent, "nexusd")
	if err := service.CheckUser(dir, "--data-dir"); err != nil || !service.Reachable() {
		t.Fatalf("its own user: %v", err)
	}
	service.uid++
	err := service.CheckUser(link+"/", "--data-dir")
	if err == nil || !strings.Contains(err.Error(), "sudo systemctl restart nexusd") {
		t.Errorf("another user, by another name of the folder: %v", err)
	}
	if err := service.CheckUser(parent, "--data-dir"); err != nil {
		t.Errorf("another folder: %v", err)
	}
	if service.Reachable() != (os.Geteuid() == 0) {
		t.Error("of other users, root and only root reaches it")
	}
}
