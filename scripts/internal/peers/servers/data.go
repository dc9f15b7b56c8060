package servers

import (
	"bytes"
	"errors"
	"fmt"
	"image"
	"image/png"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/nexusd/nexusd/internal/mcp"
)

const browserFile = "playwright.json"

func (l Layout) writeData(chromium string) error {
	var picture bytes.Buffer
	failures := png.Encode(&picture, image.NewGray(image.Rect(0, 0, 4, 4)))
	for path, content := range map[string][]byte{
		filepath.Join(l.Files(), "hello.txt"):     []byte("Hello, 世界 <&> \u2028 \"quoted\" \\ 🙂\n"),
		filepath.Join(l.Files(), "large.txt"):     bytes.Repeat([]byte("A line of a large file, é.\n"), 20_000),
		filepath.Join(l.Files(), "table.csv"):     []byte("name,count\nAda,3\n"),
		filepath.Join(l.Files(), "draft.txt"):     nil,
		filepath.Join(l.Files(), "picture.png"):   picture.Bytes(),
		filepath.Join(l.Repository(), "plan.txt"): []byte("A plan.\n"),
		filepath.Join(l.Data, browserFile):        l.browserConfig(chromium),
	} {
		failures = errors.Join(failures, os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, content, 0o600))
	}
	return errors.Join(failures, l.git("init", "--initial-branch=main"), l.git("add", "."),
		l.git("-c", "user.name=Test", "-c", "user.email=test@example.com", "commit", "--message=Add a plan"))
}

func (l Layout) git(args ...string) error {
	cmd := exec.Command("git", args...)
	// Neither the user's settings nor a hook's GIT_DIR may apply.
	cmd.Dir, cmd.Env = l.Repository(), []string{"GIT_CONFIG_NOSYSTEM=1"}
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("git %v: %w: %s", args, err, output)
	}
	return nil
}

func (l Layout) browserConfig(chromium string) []byte {
	return mcp.Encode(map[string]any{
		"outputDir": filepath.Join(l.Data, "playwright"),
		"timeouts":  map[string]int{"action": 60_000}, // the default is too short for a busy machine
		"browser": map[string]any{
			"browserName":    "chromium",
			"isolated":       true,
			"contextOptions": map[string]any{"viewport": map[string]int{"width": 320, "height": 200}},
			"launchOptions": map[string]any{
				"executablePath":  chromium,
				"headless":        true,
				"chromiumSandbox": false, // Playwright's own default: root cannot have it, and the pages are ours
				"args": []string{
					"--disable-background-networking", "--disable-component-update", "--disable-sync",
					"--disable-gpu", "--disable-quic", "--no-first-run", "--no-proxy-server",
					"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
				},
			},
		},
	})
}
