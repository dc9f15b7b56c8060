//go:build unix

package agentlink

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
)

func TestAConfigFromAPipeIsReadOnce(t *testing.T) {
	r, w, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer r.Close()
	fmt.Fprint(w, `{"mcpServers":{"a":{"command":"a"}}}`)
	_ = w.Close()
	f, err := loadConfigFiles(Config{ConfigFiles: []string{fmt.Sprint("/dev/fd/", r.Fd())}})
	if err != nil {
		t.Fatal(err)
	}
	if err := f.reload(func([]mcpconfig.Server) error { return nil }); err != nil || len(f.servers()) != 1 {
		t.Error(err, f.servers())
	}
}

func TestWritingToAPipeIsNoSave(t *testing.T) {
	path := filepath.Join(t.TempDir(), ".env")
	if err := unix.Mkfifo(path, 0o600); err != nil {
		t.Fatal(err)
	}
	f := &configFiles{envFiles: []string{path}}
	before := f.stamp()
	if err := os.Chtimes(path, time.Time{}, time.Unix(1, 0)); err != nil || f.stamp() != before {
		t.Error(err, f.stamp())
	}
}
