//go:build linux

package main

import (
	"cmp"
	"context"
	"fmt"
	"net/url"
	"os"
	"path/filepath"

	"github.com/nexusd/nexusd/scripts/internal/bench/corpus"
)

// recallLibrary times what the measure recall leaves out: all but search.
func recallLibrary(ctx context.Context, s *storedTrial, notes int) error {
	path := s.broker.Env.Path
	if err := corpus.Write(path("notes"), notes); err != nil {
		return err
	}
	// A tenth of the notes go into one folder, which is moved.
	err := os.Mkdir(path("notes/tenth"), 0o700)
	folders, _ := filepath.Glob(path("notes/folder-*9")) // the pattern is valid
	for _, folder := range folders {
		err = cmp.Or(err, os.Rename(folder, path("notes/tenth/"+filepath.Base(folder))))
	}
	if err != nil {
		return err
	}
	created := fmt.Sprintf(`"created": %d,`, notes)
	search := s.tool(ctx, "recall_search", fmt.Sprintf(`{"query":%q}`, corpus.Questions(notes)[0]))
	const found = `"matched_terms":[`
	write := s.tool(ctx, "recall_write", `{"target":"markdown","action":"create","path":"recall/docs/inbox/new-#.md",
		"content":"A note with a link to [[note-7]]."}`)
	afterWrite := func(ask func() (string, error)) func() (string, error) {
		return func() (string, error) {
			_, writeErr := write()
			answer, err := ask()
			return answer, cmp.Or(writeErr, err)
		}
	}
	list := s.tool(ctx, "recall_maintain", `{"action":"list","prefix":"recall/docs/folder-7"}`)
	linked := s.page("/recall/library?path=recall/docs/folder-0/note-7.md")
	move := func() (string, error) {
		return s.browser.Post("/recall/library/move?path=recall/docs/tenth",
			url.Values{"folder": {"recall"}, "name": {"moved"}})
	}
	return s.take(
		storedStep{"the peer: tar with gzip -1", 1, program(ctx, "tar", "cf", path("notes.tgz"), "-I", "gzip -1", "-C",
			path("notes"), "."), ""},
		storedStep{"import", 1, s.command(ctx, "recall", "import", path("notes")), created},
		storedStep{"the first search after it", 1, search, found},
		singleStep("", func() error { return os.RemoveAll(path("notes")) }),
		storedStep{"export to a zip", 1, s.command(ctx, "recall", "export", "--zip", path("notes.zip")), created},
		storedStep{"search", 21, search, found},
		storedStep{"read", 21, s.tool(ctx, "recall_read", `{"path":"recall/docs/folder-0/note-#.md"}`), `"body"`},
		storedStep{"write", 21, write, `"revision":1`},
		storedStep{"list", 21, list, "note-3500.md"},
		storedStep{"write, then list", 9, afterWrite(list), "note-3500.md"},
		storedStep{"the console: the top folder", 9, s.page("/recall/library"), "docs"},
		storedStep{"the console: a note with backlinks", 9, linked, "new-0"},
		storedStep{"write, then that page", 9, afterWrite(linked), "new-0"},
		storedStep{"the console: moving a tenth of the notes", 1, move, "recall/moved"},
		s.peak(ctx, "recall"),
		singleStep("backup", func() error { return s.broker.Backup(ctx, path("backup")) }),
		singleStep("", func() error { return s.broker.Erase(ctx) }),
		singleStep("restore", func() error { return s.broker.Restore(ctx, path("backup")) }),
		s.resume(ctx, "start until ready"),
		storedStep{"the first search, with no saved index", 1, search, found},
	)
}
