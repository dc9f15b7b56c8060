package recall

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/sdk/sdktest"
)

// generateVault writes notes of about 2 KB, 100 to a folder. Each links to eight others, to
// its folder's index, of which every folder has one, and to the hub.
func generateVault(b *testing.B, notes int) string {
	dir := b.TempDir()
	random := rand.New(rand.NewPCG(21, 3))
	words := rand.NewZipf(random, 1.1, 1, 50_000)
	for i := range notes {
		var text strings.Builder
		fmt.Fprintf(&text, "---\ntags: [t%d]\n---\n[[Hub]] [up](index.md) #area/a%d\n", i%50, i%20)
		for range 8 {
			fmt.Fprintf(&text, "\n## Part\n\n[[Note %d#Part|see]]", random.IntN(notes))
			for range 50 {
				fmt.Fprintf(&text, " w%d", words.Uint64())
			}
			text.WriteString("\n")
		}
		name := fmt.Sprintf("f%d/Note %d.md", i/100, i)
		if i%100 == 99 {
			name = fmt.Sprintf("f%d/index.md", i/100)
		} else if i == 0 {
			name = "Hub.md"
		}
		file := filepath.Join(dir, name)
		if os.MkdirAll(filepath.Dir(file), 0o700) != nil || os.WriteFile(file, []byte(text.String()), 0o600) != nil {
			b.Fatal("cannot write ", file)
		}
	}
	return dir
}

func BenchmarkVault(b *testing.B) {
	for _, notes := range []int{200, 2000, 20_000} {
		b.Run(fmt.Sprint(notes), func(b *testing.B) { benchmarkVault(b, generateVault(b, notes)) })
	}
}

func benchmarkVault(b *testing.B, dir string) {
	var host *sdktest.Host
	owner := b
	run := func(b *testing.B, arguments ...string) {
		if out := host.Run(append([]string{"recall"}, arguments...)...); out.Stderr != "" {
			b.Fatal(out.Stderr)
		}
	}
	visit := func(b *testing.B, target string, fields ...string) {
		if got := host.Visit(target, fields...); got.Status != http.StatusOK {
			b.Fatal(got.Body)
		}
	}
	b.Run("import", func(b *testing.B) {
		for b.Loop() {
			host = sdktest.New(owner, New())
			run(b, "import", dir, "--into", "v")
			visit(b, libraryPage) // which waits for the index
		}
	})
	b.Run("export", func(b *testing.B) {
		for b.Loop() {
			run(b, "export", "--zip", filepath.Join(b.TempDir(), "v.zip"))
		}
	})
	for _, c := range [][3]string{{"note", "recall/v/f0", "Note 1.md"}, {"hub", "recall/v", "Hub.md"}} {
		b.Run("page of "+c[0], func(b *testing.B) {
			for b.Loop() {
				visit(b, pageOf(c[1]+"/"+c[2]))
			}
		})
		b.Run("rename "+c[0], func(b *testing.B) {
			for name := c[2]; b.Loop(); name = "x" + name {
				visit(b, below("move", c[1]+"/"+name), "folder", c[1], "name", "x"+name)
			}
		})
	}
	b.Run("move all", func(b *testing.B) {
		for name := "v"; b.Loop(); name += "v" {
			visit(b, below("move", "recall/"+name), "folder", "recall", "name", name+"v")
		}
	})
}
