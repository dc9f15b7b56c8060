package recall

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

func TestAMoveThatStopsAnywhereIsFinishedAfterARestart(t *testing.T) {
	t.Parallel()
	files := map[string]string{
		"Home.md": "[[a/b/One]] [x](a/b/b/Two.md) [[Three]]", "a/b/One.md": "[x](../../Home.md) [x](b/Two.md)",
		"a/b/b/Two.md": "[x](../../Three.md)", "a/Three.md": "near", "Three.md": "far",
	}
	want := map[string]string{
		"Home.md": "[[One]] [x](a/b/Two.md) [[Three]]", "a/One.md": "[x](../Home.md) [x](b/Two.md)",
		"a/b/Two.md": "[x](../Three.md)", "a/Three.md": "near", "Three.md": "far",
	}
	for steps := range 4 {
		t.Run(fmt.Sprint("after ", steps, " steps"), func(t *testing.T) {
			t.Parallel()
			stopping := New()
			stopping.Run = nil
			sdk.AddTool(stopping, sdk.Tool{Name: "begin"}, func(ctx context.Context, _ struct{}) (args, error) {
				r := &recall{writer: library.NewWriter(), catalog: catalog.New(func() string { return "" })}
				m := library.Moving{
					From: "recall/v/a/b", To: "recall/v/a", Began: time.Now(), Vaults: []string{"recall/v"},
				}
				for _, file := range []string{"recall/v/a/b/b/Two.md", "recall/v/a/b/One.md"}[:min(steps, 2)] {
					equal(t, "move", r.writer.Move(ctx, map[string]string{file: m.PathAfter(file)}), nil)
				}
				links, err := r.catalog.Links(ctx)
				equal(t, "links", err, nil)
				if _, plan := links.Plan(m); steps == 3 {
					_, err = r.relink(ctx, plan, m.Began)
					equal(t, "relink", err, nil)
				}
				return args{}, library.BeginMove(ctx, m)
			})
			m := memory{sdktest.New(t, stopping), t}
			m.command("import", folderOf(t, files), "--into", "v")
			m.call("begin", args{})
			for _, place := range []string{"recall", "recall/v/a"} {
				contains(t, m.Run("recall", "purge", place, "--yes").Stderr, "has not finished")
			}
			equal(t, "a purge elsewhere", m.Run("recall", "purge", "recall/v/Home.md", "--yes").Status, 0)

			next := New()
			sdk.AddTool(next, sdk.Tool{Name: "await"}, func(ctx context.Context, _ struct{}) (args, error) {
				for ; ; time.Sleep(time.Millisecond) {
					if begun, err := library.BegunMove(ctx); err != nil || begun.From == "" {
						return args{}, err
					}
				}
			})
			equal(t, "restart", m.Install(next), nil)
			m.call("await", args{})
			equal(t, "files", m.exportOf("v"), want)
		})
	}
}

func TestARenameOfCaseOrExtensionKeepsPathsExact(t *testing.T) {
	t.Parallel()
	m := newMemory(t)
	m.put("recall/v/readme.md", "x", "recall/v/from.md", "[x](readme.md) [[readme]]")
	m.move("recall/v/readme.md", "recall/v/README")
	contains(t, m.raw("recall/v/from.md"), "[x](README.md) [[readme]]")
	m.move("recall/v/README.md", "recall/v/README.markdown")
	contains(t, m.raw("recall/v/from.md"), "[x](README.markdown) [[readme]]")
}

func TestNothingMovesIntoAnAttachment(t *testing.T) {
	t.Parallel()
	m := newMemory(t)
	m.command("import", folderOf(t, map[string]string{"LICENSE": "x", "a.md": "x"}), "--into", "v")
	contains(t, m.visit(below("move", "recall/v/a.md"), "folder", "recall/v/LICENSE", "name", "a"),
		"is a file, and no folder")
}
