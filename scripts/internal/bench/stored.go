//go:build linux

package main

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"strings"
	"syscall"

	"github.com/nexusd/nexusd/scripts/internal/load"
	"github.com/nexusd/nexusd/scripts/internal/proc"
	"github.com/nexusd/nexusd/scripts/internal/script"
	"github.com/nexusd/nexusd/scripts/internal/stack"
)

// storedMeasures time the start of nexusd and what it stores, each at a usual size and at ten times that.
func storedMeasures() []measure {
	all := []measure{{name: "start", title: "An empty broker and its commands", run: onStored(false, emptyBroker)}}
	for _, m := range []struct {
		name, title string
		size        int
		run         func(context.Context, *storedTrial, int) error
	}{
		{"audit", "audit records", 100_000, auditLog},
		{"library", "notes in Recall", 10_000, recallLibrary},
		{"plugins", "workflow templates, private notes and chat messages", 300, otherPlugins},
	} {
		for _, variant := range []struct {
			suffix, title string
			size          int
			postgres      bool
		}{{"", "", m.size, false}, {"-large", "", 10 * m.size, false}, {"-postgres", ", in PostgreSQL", m.size, true}} {
			all = append(all, measure{
				name: m.name + variant.suffix, title: number(float64(variant.size)) + " " + m.title + variant.title,
				once: true, run: onStored(variant.postgres, func(ctx context.Context, s *storedTrial) error {
					return m.run(ctx, s, variant.size)
				}),
			})
		}
	}
	for i := range all {
		all[i].noTransport = true
	}
	return all
}

// storedTrial is a trial of one broker with no node.
type storedTrial struct {
	*trial
	broker  *stack.Stored
	browser *stack.Browser
}

func onStored(postgres bool, run func(context.Context, *storedTrial) error) func(context.Context, *trial) error {
	return func(ctx context.Context, t *trial) error {
		env, err := t.newEnv()
		if err != nil {
			return err
		}
		s := &storedTrial{trial: t}
		if s.broker, err = env.StartStored(ctx, postgres); err != nil {
			return err
		}
		if s.browser, err = s.broker.SignIn(ctx); err != nil {
			return err
		}
		return run(ctx, s)
	}
}

// storedStep is a request, whose answer must hold want. The median of its times is recorded, if it has a label.
type storedStep struct {
	label string
	times int
	ask   func() (string, error)
	want  string
}

func (s *storedTrial) take(steps ...storedStep) error {
	for _, step := range steps {
		took, err := load.MedianTime(step.times, func() error {
			answer, err := step.ask()
			if err == nil && !strings.Contains(answer, step.want) {
				err = fmt.Errorf("the answer lacks %q: %.500s", step.want, answer)
			}
			return err
		})
		if err != nil {
			return fmt.Errorf("%s: %w", cmp.Or(step.label, "a step that is not timed"), err)
		}
		if step.label != "" {
			s.record(step.label+", ms", millis(took))
		}
	}
	return nil
}

// singleStep is a step that is taken once, and checks itself.
func singleStep(label string, work func() error) storedStep {
	return storedStep{label, 1, func() (string, error) { return "", work() }, ""}
}

// numbered replaces each # in text with how often it was called before.
func numbered(text string) func() string {
	calls := -1
	return func() string {
		calls++
		return strings.ReplaceAll(text, "#", fmt.Sprint(calls))
	}
}

// route gets a path, or posts a numbered body to it.
func (s *storedTrial) route(ctx context.Context, path, body string) func() (string, error) {
	method, next := http.MethodPost, numbered(body)
	if body == "" {
		method = http.MethodGet
	}
	return func() (string, error) {
		result := s.broker.Client(0).Do(ctx, method, path, next())
		return result.Text, result.Err()
	}
}

// tool calls one with numbered arguments.
func (s *storedTrial) tool(ctx context.Context, name, arguments string) func() (string, error) {
	next := numbered(arguments)
	return func() (string, error) {
		result := s.broker.Client(0).Call(ctx, name, next())
		return result.Text, result.Err()
	}
}

func (s *storedTrial) page(path string) func() (string, error) {
	return func() (string, error) { return s.browser.Get(path) }
}

func (s *storedTrial) command(ctx context.Context, args ...string) func() (string, error) {
	return func() (string, error) { return s.broker.Run(ctx, args...) }
}

func program(ctx context.Context, argv ...string) func() (string, error) {
	return func() (string, error) {
		out, err := proc.Output(proc.Command(ctx, argv...))
		return string(out), err
	}
}

func (s *storedTrial) stop(ctx context.Context) storedStep {
	return singleStep("", func() error { return s.broker.Stop(ctx, syscall.SIGTERM) })
}

func (s *storedTrial) resume(ctx context.Context, label string, flags ...string) storedStep {
	return singleStep(label, func() error { return s.broker.Resume(ctx, flags...) })
}

// peak records the memory of a plugin, or for "" of the broker.
func (s *storedTrial) peak(ctx context.Context, plugin string) storedStep {
	return singleStep("", func() error {
		pids, err := s.broker.PluginPIDs(ctx)
		pids[""] = s.broker.Process.PID()
		memory, memoryErr := proc.MemoryOf(pids[plugin])
		s.record(cmp.Or(plugin, "the broker")+": peak memory, with mapped files, MiB", memory.Peak/1024)
		s.record(cmp.Or(plugin, "the broker")+": anonymous memory, MiB", memory.Anonymous/1024)
		return cmp.Or(err, memoryErr)
	})
}

func emptyBroker(ctx context.Context, s *storedTrial) error {
	err := s.take(
		s.stop(ctx), s.resume(ctx, "start until ready"),
		storedStep{"nexusd --version", 21, program(ctx, script.Path("nexusd"), "--version"), "nexusd"},
		storedStep{"nexusd node list", 21, s.command(ctx, "node", "list"), "[]"},
		storedStep{"nexusd vector status, a plugin's command", 21, s.command(ctx, "vector", "status"), "sources"},
		storedStep{"the peer: starting true", 21, program(ctx, "true"), ""},
	)
	pids, listErr := s.broker.PluginPIDs(ctx)
	var anonymous float64
	for _, pid := range pids {
		memory, memoryErr := proc.MemoryOf(pid)
		anonymous, err = anonymous+memory.Anonymous, cmp.Or(err, memoryErr)
	}
	s.record("anonymous memory of all idle plugins, MiB", anonymous/1024)
	return cmp.Or(err, listErr)
}

func otherPlugins(ctx context.Context, s *storedTrial, size int) error {
	workflow := func(arguments string) func() (string, error) {
		return s.tool(ctx, "workflow_template_manage", arguments)
	}
	notes := func(arguments string) func() (string, error) { return s.tool(ctx, "private_note_manage", arguments) }
	listNotes := notes(`{"action":"status","status_action":"list"}`)
	counted := fmt.Sprintf(`"notes_count":%d,`, size)
	return s.take(
		storedStep{"workflow: publish", size, workflow(`{"action":"publish","template":{"id":"t#","version":"1",
			"title":"Restart service#","match":{"keywords":["service#","restart","rotate logs"]},
			"completion_conditions":["Done"],"steps":[{"id":"run","title":"Run","phase":"execute"}]}}`), `"active"`},
		storedStep{"workflow: match", 21, workflow(`{"action":"match","goal":"restart service7"}`), `"t7"`},
		storedStep{"workflow: list", 21, workflow(`{"action":"list"}`), `"t0"`},
		storedStep{"workflow: the console's list", 9, s.page("/workflow"), "Restart service"},

		storedStep{"private notes: write", size, notes(`{"action":"write","confirmed":true,
			"path":"notes/hosts/host#.md","title":"Sign-in of host#","content":"word #"}`), "notes/hosts/host"},
		storedStep{"private notes: search", 21, notes(`{"action":"search","query":"sign-in host7"}`), "host7.md"},
		storedStep{"private notes: read", 21, notes(`{"action":"read","path":"notes/hosts/host#.md"}`), "word "},
		storedStep{"private notes: list", 21, listNotes, counted},
		storedStep{"private notes: the console's list", 9, s.page("/notes"), "Sign-in of host"},

		storedStep{"live: add an agent", size / 10, s.route(ctx, "/v1/agents", `{"name":"a#"}`), `"key"`},
		storedStep{"live: send", size, s.route(ctx, "/v1/chat/messages", `{"to":"a0","text":"word #"}`), `"id"`},
		storedStep{"live: list the threads", 9, s.route(ctx, "/v1/chat/threads", ""), "a0"},
		storedStep{"live: the console's chat", 9, s.page("/live/chat/a0"), fmt.Sprint("word ", size-1)},

		s.stop(ctx), s.resume(ctx, "start until ready"),
		storedStep{"private notes: the first list after it", 1, listNotes, counted},
	)
}
