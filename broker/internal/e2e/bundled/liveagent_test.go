package bundled

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// newDaemonOnFixedPort is a Daemon that comes back at the same address, as a pasted prompt needs.
func newDaemonOnFixedPort(t *testing.T) *testbed.Daemon {
	d := &testbed.Daemon{Machine: testbed.NewMachine(t), T: t, Address: fmt.Sprint("127.0.0.1:", testbed.FreePort())}
	d.StartBroker()
	return d
}

// agentSession stands in for a coding agent on a machine of its own. It runs only what its prompt says.
type agentSession struct {
	*testbed.Machine
	testbed.AgentInvitation
	home string
}

func newAgentSession(t *testing.T, made testbed.AgentInvitation) *agentSession {
	home := filepath.Join(t.TempDir(), "an agent's home")
	must.Do(os.Mkdir(home, 0o700))
	s := &agentSession{
		&testbed.Machine{
			T: t, StateDir: filepath.Join(home, "state"), Env: []string{"PATH=" + os.Getenv("PATH"), "HOME=" + home},
		}, made, home,
	}
	check.Contains(t, s.Sh(s.block("sh", "END_OF_STATE")), made.ID)
	return s
}

// block returns the prompt's first fenced block that matches pattern, with placeholders and values put in by turns.
func (s *agentSession) block(language, pattern string, fill ...string) string {
	s.T.Helper()
	for _, block := range regexp.MustCompile("(?s)```"+language+"\n(.*?)\n```").FindAllStringSubmatch(s.Prompt, -1) {
		if regexp.MustCompile(pattern).MatchString(block[1]) {
			return strings.NewReplacer(fill...).Replace(block[1])
		}
	}
	s.T.Fatalf("the prompt has no block like %s", pattern)
	return ""
}

// listener is a background command, whose end wakes the session.
type listener struct {
	*testbed.Process
	t *testing.T
}

// listen confirms the messages up to cursor, if there is one.
func (s *agentSession) listen(cursor ...int) listener {
	command := s.block("sh", `^sh \S+ listen$`)
	if len(cursor) > 0 {
		command = s.block("sh", `^sh \S+ listen CURSOR$`, "CURSOR", fmt.Sprint(cursor[0]))
	}
	cmd := s.Command("exec " + command)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	l := listener{s.StartCommand(cmd, command), s.T}
	s.T.Cleanup(l.kill)
	return l
}

// kill ends curl too, as an agent's harness does.
func (l listener) kill() {
	if l.Signal(syscall.Signal(0)) == nil {
		_ = syscall.Kill(-l.Pid, syscall.SIGKILL) // it may have ended since
	}
	l.ExitStatus()
}

type liveEvent struct {
	ID                 int
	From, Thread, Text string
}

type eventBatch struct {
	Cursor, Redelivered int
	Events              []liveEvent
}

// awaitEvents waits for the listener's end, and expects these texts.
func (l listener) awaitEvents(texts ...string) eventBatch {
	l.t.Helper()
	check.Equal(l.t, "the listener's status", l.ExitStatus(), 0)
	got := must.Decode[eventBatch](l.Find(l.t, `(?m)^(\{"cursor".*)`))
	if !slices.EqualFunc(got.Events, texts, func(e liveEvent, text string) bool { return e.Text == text }) {
		l.t.Fatalf("got %.600s, want %.600q", must.Encode(got), texts)
	}
	check.Contains(l.t, l.Output.String(), fmt.Sprintf(".sh listen %d\n", got.Cursor))
	return got
}

// reply returns the command that answers an event.
func (s *agentSession) reply(to liveEvent, text string) string {
	return s.block("sh", `^sh \S+ send`, "FROM", to.From, "THREAD", to.Thread, "ID", fmt.Sprint(to.ID),
		"Your answer, in Markdown.", text)
}

func (s *agentSession) check() string { return s.block("sh", `^sh \S+ check$`) }

// commandOwner plays the owner with the nexusd commands.
type commandOwner struct{ *testbed.Daemon }

func (o commandOwner) say(agent, text string) {
	send := o.Command("nexusd chat send " + agent)
	send.Stdin = strings.NewReader(text)
	must.Get(send.Output())
}

func (o commandOwner) awaitPresence(agent, presence string) {
	o.T.Helper()
	type listed struct{ Name, Presence string }
	check.Eventually(o.T, agent+" "+presence, func() bool {
		return slices.Contains(must.Decode[[]listed](o.Sh("nexusd agent list --json")), listed{agent, presence})
	})
}

func (o commandOwner) awaitConversation(agent string, want []chatMessage) {
	o.T.Helper()
	check.Equal(o.T, "the conversation",
		must.Encode(must.Decode[[]chatMessage](o.Sh("nexusd chat read --json "+agent))), must.Encode(want))
}
