package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
)

type invitation struct{ ID, Name, Key, Prompt string }

// invite takes "create NAME" or "rekey NAME".
func (h *hub) invite(arguments string) invitation {
	return decode[invitation](h.sh("nexusd agent --json " + arguments))
}

// newSteadyHub is a hub that comes back at the same address, as a pasted prompt needs.
func newSteadyHub(t *testing.T) *hub {
	h := &hub{machine: newMachine(t), t: t, address: fmt.Sprint("127.0.0.1:", freePort())}
	h.startBroker()
	return h
}

// session stands in for a coding agent on a machine of its own. It runs only what its prompt says.
type session struct {
	*machine
	invitation
	home string
}

func paste(t *testing.T, made invitation) *session {
	home := filepath.Join(t.TempDir(), "an agent's home")
	must(os.Mkdir(home, 0o700))
	s := &session{
		&machine{
			t: t, stateDir: filepath.Join(home, "state"), env: []string{"PATH=" + os.Getenv("PATH"), "HOME=" + home},
		}, made, home,
	}
	contains(t, s.sh(s.block("sh", "END_OF_STATE")), made.ID)
	return s
}

// block returns the prompt's first fenced block that matches pattern, with placeholders and values put in by turns.
func (s *session) block(language, pattern string, fill ...string) string {
	s.t.Helper()
	for _, block := range regexp.MustCompile("(?s)```"+language+"\n(.*?)\n```").FindAllStringSubmatch(s.Prompt, -1) {
		if regexp.MustCompile(pattern).MatchString(block[1]) {
			return strings.NewReplacer(fill...).Replace(block[1])
		}
	}
	s.t.Fatalf("the prompt has no block like %s", pattern)
	return ""
}

// listener is a background command, whose end wakes the session.
type listener struct {
	*process
	t *testing.T
}

// listen confirms the messages up to cursor, if there is one.
func (s *session) listen(cursor ...int) listener {
	command := s.block("sh", `^sh \S+ listen$`)
	if len(cursor) > 0 {
		command = s.block("sh", `^sh \S+ listen CURSOR$`, "CURSOR", fmt.Sprint(cursor[0]))
	}
	cmd := s.command("exec " + command)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	l := listener{s.launch(cmd, command), s.t}
	s.t.Cleanup(l.kill)
	return l
}

// kill ends curl too, as an agent's harness does.
func (l listener) kill() {
	if l.Signal(syscall.Signal(0)) == nil {
		_ = syscall.Kill(-l.Pid, syscall.SIGKILL) // it may have ended since
	}
	l.wait()
}

type liveEvent struct {
	ID                 int
	From, Thread, Text string
}

type mail struct {
	Cursor, Redelivered int
	Events              []liveEvent
}

// mail waits for the listener's end, and demands these texts.
func (l listener) mail(texts ...string) mail {
	l.t.Helper()
	equal(l.t, "the listener's status", l.wait(), 0)
	got := decode[mail](l.find(l.t, `(?m)^(\{"cursor".*)`))
	if !slices.EqualFunc(got.Events, texts, func(e liveEvent, text string) bool { return e.Text == text }) {
		l.t.Fatalf("got %.600s, want %.600q", encode(got), texts)
	}
	contains(l.t, l.output.String(), fmt.Sprintf(".sh listen %d\n", got.Cursor))
	return got
}

// reply returns the command that answers an event.
func (s *session) reply(to liveEvent, text string) string {
	return s.block("sh", `^sh \S+ send`, "FROM", to.From, "THREAD", to.Thread, "ID", fmt.Sprint(to.ID),
		"Your answer, in Markdown.", text)
}

func (s *session) check() string { return s.block("sh", `^sh \S+ check$`) }

// commandOwner plays the owner with the nexusd commands.
type commandOwner struct{ *hub }

func (o commandOwner) say(agent, text string) {
	send := o.command("nexusd chat send " + agent)
	send.Stdin = strings.NewReader(text)
	value(send.Output())
}

func (o commandOwner) awaitPresence(agent, presence string) {
	o.t.Helper()
	type listed struct{ Name, Presence string }
	eventually(o.t, agent+" "+presence, func() bool {
		return slices.Contains(decode[[]listed](o.sh("nexusd agent list --json")), listed{agent, presence})
	})
}

func (o commandOwner) awaitConversation(agent string, want []said) {
	o.t.Helper()
	equal(o.t, "the conversation", encode(decode[[]said](o.sh("nexusd chat read --json "+agent))), encode(want))
}
