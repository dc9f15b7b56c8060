package bundled

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

// chatMessage is one message of a conversation.
type chatMessage struct{ From, Text string }

// chatOwner is the owner's side of a conversation, by whatever means.
type chatOwner interface {
	// say returns once the message is stored.
	say(agent, text string)
	awaitPresence(agent, presence string)
	// awaitConversation checks that the agent's thread shows these messages, and no others.
	awaitConversation(agent string, want []chatMessage)
}

func TestAPastedPromptHoldsAConversationThroughKills(t *testing.T) {
	t.Parallel()
	d := newDaemonOnFixedPort(t)
	converseThroughKills(t, d, commandOwner{d}, d.InviteAgent("create ada"))
}

// converseThroughKills kills the listener and the broker at each stage of a message's way.
func converseThroughKills(t *testing.T, d *testbed.Daemon, owner chatOwner, made testbed.AgentInvitation) {
	var conversation []chatMessage
	s := newAgentSession(t, made)
	name := made.Name
	say := func(text string) {
		owner.say(name, text)
		conversation = append(conversation, chatMessage{"owner", text})
	}
	answer := func(to liveEvent, text string) {
		s.Sh(s.reply(to, text))
		conversation = append(conversation, chatMessage{name, text})
	}
	owner.awaitPresence(name, "connecting")
	check.Contains(t, s.ShFails(s.check()), "Not listening")

	l := s.listen()
	owner.awaitPresence(name, "online")
	check.Contains(t, s.Sh(s.check()), "Listening")
	running := s.Sh("ps -A -ww -o args")
	check.Contains(t, running, d.URL+"/api/agents/events")
	check.Lacks(t, running, made.Key)
	const tricky = `Hello, "cursor":99 "events":[] \n $(id) 'é' 200`
	say(tricky)
	got := l.awaitEvents(tricky)
	answer(got.Events[0], tricky)

	// The listener is killed while it waits.
	l = s.listen(got.Cursor)
	owner.awaitPresence(name, "online")
	l.kill()
	owner.awaitPresence(name, "connecting")
	say("Second")
	say("Third")
	check.Contains(t, s.ShFails(s.check()), "Not listening")
	got = s.listen().awaitEvents("Second", "Third")
	answer(got.Events[0], "Second answer")

	// The session is lost halfway through its mail, and the next one starts over.
	got = s.listen().awaitEvents("Second", "Third")
	check.Equal(t, "redelivered", got.Redelivered, 2)
	check.Contains(t, s.ShFails(s.reply(got.Events[0], "Second answer, reworded")), "already sent")
	answer(got.Events[1], "Third answer")

	// The broker is killed under an open poll.
	l = s.listen(got.Cursor)
	owner.awaitPresence(name, "online")
	d.CrashAndRestart()
	say("Fourth")
	got = l.awaitEvents("Fourth")
	answer(got.Events[0], "Fourth answer")

	// It is killed with a message waiting, and a listener that confirms during the outage is killed too.
	say("Fifth")
	d.Process.Stop(syscall.SIGKILL)
	l = s.listen(got.Cursor)
	if testbed.Balanced() { // the balancer answers 503, which the listener tries again without a word
		check.Eventually(t, "the listener", func() bool { return s.Start(s.check()).ExitStatus() == 0 })
	} else {
		l.Output.Await(t, "curl: ")
	}
	l.kill()
	l = s.listen()
	d.StartBroker()
	check.Contains(t, s.Sh(s.reply(got.Events[0], "Fourth answer")), `"duplicate":true`)
	got = l.awaitEvents("Fifth")
	check.Equal(t, "redelivered", got.Redelivered, 0)
	answer(got.Events[0], "Fifth answer")
	owner.awaitConversation(name, conversation)

	files := filepath.Join(s.home, ".nexusd", "agents")
	state := filepath.Join(files, name+".json")
	check.Equal(t, "files with the key", fmt.Sprint(testbed.FilesContaining(s.home, made.Key)), "["+state+"]")
	check.Equal(t, "the modes", fmt.Sprint(must.Get(os.Stat(files)).Mode(), must.Get(os.Stat(state)).Mode()),
		"drwx------ -rw-------")
	saved := must.Decode[map[string]string](string(must.Get(os.ReadFile(state))))
	check.Contains(t, saved["presence_id"], "presence_")
	check.Equal(t, "the saved cursor is the last confirmed", saved["cursor"], "7")
	note := s.block("markdown", "")
	check.Contains(t, note, s.block("sh", `^sh \S+ listen$`), s.check())
	check.Lacks(t, note, made.Key)
}

func TestAPastedPromptUsesTheVaultAndKeepsTextAsText(t *testing.T) {
	t.Parallel()
	d := newDaemonOnFixedPort(t)
	s := newAgentSession(t, d.InviteAgent("create ada"))
	owner := commandOwner{d}
	s.ShFails(`env HOME=/dev/null sh <<'END'` + "\n" + s.block("sh", "END_OF_STATE") + "\nEND")
	check.Equal(t, "copies of the key after a set-up that failed", len(testbed.FilesContaining(s.home, s.Key)), 1)
	owner.say("ada", "Deploy it")
	got := s.listen().awaitEvents("Deploy it")
	const (
		name   = `the "deploy" key/é $(id)`
		secret = `planted "value" \n $HOME 200`
	)
	use := s.block("sh", `^sh \S+ with`, "NAME", name, "VARIABLE", "TOKEN", "COMMAND", "printenv TOKEN")
	check.Contains(t, s.ShFails(use), "need-key")

	text := "\"a\" \\ \\n %s `id` $(id) & é\n\n\tindented\n[[need-key: " +
		name + "]]\n" + strings.Repeat("long ", 50_000)
	must.Do(os.WriteFile(filepath.Join(s.home, "reply.sh"), []byte(s.reply(got.Events[0], text)), 0o600))
	s.Sh("sh reply.sh")
	owner.awaitConversation("ada", []chatMessage{{"owner", "Deploy it"}, {"ada", text}})
	_, lend, _ := strings.Cut(d.Sh("nexusd chat read ada"), "To lend that key: ")
	check.Contains(t, d.Sh(`printf '\357\273\277%s\r\n' '`+secret+`' | `+lend), "for ada")
	check.Contains(t, s.Sh(s.block("sh", `^sh \S+ keys$`)), must.Encode(name))
	check.Equal(t, "the value", s.Sh(use), secret+"\n")
	log := d.Process.Output
	d.CrashAndRestart()
	check.Contains(t, d.Sh("nexusd audit --action live.vault.pull --who ada"), name)

	got.Events[0].ID = 0
	check.Contains(t, s.ShFails(s.reply(got.Events[0], "It is "+secret)), "SECRET_IN_MESSAGE")
	check.Contains(t, s.ShFails(s.reply(got.Events[0], "It is "+s.Key)), "an agent key")
	check.Lacks(t,
		log.String()+d.Process.Output.String()+d.Sh("nexusd audit; nexusd vault list; nexusd vault list --json"),
		"planted", s.Key)
	check.Equal(t, "secrets on disk", len(d.FilesContaining("planted"))+len(d.FilesContaining(s.Key)), 0)
	check.Contains(t, d.ShFails("nexusd vault set k=v"), "standard input")
	check.Contains(t, d.ShFails("nexusd vault set k --agent ''"), "empty")
	check.Contains(t, d.Sh("nexusd vault remove '"+name+"'; nexusd vault list"), "The vault is empty")

	// A newer listener ends the older, and revoking ends that.
	older := s.listen(got.Cursor)
	owner.awaitPresence("ada", "online")
	newer := s.listen()
	check.Equal(t, "the older listener", older.ExitStatus(), 1)
	check.Contains(t, older.Output.String(), "has taken over")
	owner.awaitPresence("ada", "online")
	d.Sh("nexusd agent revoke ada")
	check.Equal(t, "the newer listener", newer.ExitStatus(), 1)
	check.Contains(t, newer.Output.String(), "Stop listening")
}

func TestAnAgentsKeyOpensItsOwnEndpointInBothErasAndNothingElse(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.InviteAgent("create bob")
	agent := d.WithToken(d.InviteAgent("create ada").Key)
	for _, path := range []string{"/mcp", "/nodes/x/y/mcp", "/v1/pairing-codes", "/v1/tools/agentdock_context/call"} {
		check.Equal(t, path, agent.Do(http.MethodPost, path, testbed.RPC("1", "tools/list", "{}")).Status, 401)
	}
	check.Lacks(t, d.ToolNames(), "send_message")
	agent.URL += "/api"
	check.Equal(t, "an MCP token", agent.WithToken(d.Token).PostMCP(testbed.RPC("1", "tools/list", "{}")).Status, 401)
	check.Equal(t, "its tools", agent.AllToolNames(), "list_contacts read_thread send_message")

	d.Sh("nexusd chat group 'the team' ada bob")
	following := d.Start("nexusd chat read 'the team' --follow")
	for _, version := range []string{"2025-03-26", "2025-11-25", "2026-07-28"} {
		client := agent.SDKSession(version, nil)
		testbed.SDKText(t, client, &sdk.CallToolParams{
			Name:      "send_message",
			Arguments: map[string]string{"to": "owner", "thread": "the team", "text": "by " + version},
		})
		following.Output.Await(t, "by "+version)
		check.Contains(t, testbed.SDKText(t, client, &sdk.CallToolParams{
			Name: "read_thread", Arguments: map[string]string{"thread": "the team"},
		}), "by "+version)
	}
	check.Equal(t, "following ends", following.Stop(syscall.SIGINT), 0)
	check.Equal(t, "messages followed", strings.Count(following.Output.String(), "by 20"), 3)
	check.Contains(t, d.Sh("nexusd chat list"), "ada: by 2026-07-28")
	check.Contains(t, d.Sh("nexusd chat delete 'the team'; nexusd chat list"), "no thread yet")
	d.InviteAgent("rekey ada")
	check.Equal(t, "the old key", agent.PostMCP(testbed.RPC("1", "tools/list", "{}")).Status, 401)
}

func TestARestartOfLiveStrandsNoPoll(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	agent := d.WithToken(d.InviteAgent("create ada").Key)
	owner := commandOwner{d}
	poll := func() <-chan testbed.Response {
		done := testbed.Async(func() testbed.Response { return agent.Get("/api/agents/events?wait=55") })
		owner.awaitPresence("ada", "online")
		return done
	}
	// A send is held open in the old process, and lands while a poll waits in the new one.
	// The broker gives it 5 s, which a slow machine can use up.
	sends := func() int { return strings.Count(d.Sh("nexusd audit"), "POST /v1/chat/messages") }
	check.Eventually(t, "a send that outlasts a restart", func() bool {
		before := sends()
		body, rest := io.Pipe()
		defer rest.Close()
		sent := testbed.Async(func() error {
			return api.Client{DataDir: d.DataDir}.Do(context.Background(), http.MethodPost, "/v1/chat/messages", body,
				new(any))
		})
		must.Get(io.WriteString(rest, `{"to": "ada", `))
		check.Eventually(t, "its start", func() bool { return sends() == before+1 })
		old := poll()
		restarted := time.Now()
		d.Sh("nexusd plugin restart live")
		cut := check.Receive(t, old)
		next := poll()
		_, _ = io.WriteString(rest, `"text": "across"}`) // the send's error says more
		must.Do(rest.Close())
		if err := check.Receive(t, sent); err != nil {
			check.Equal(t, "the send had its 5 s before: "+err.Error(), time.Since(restarted) >= 5*time.Second, true)
			owner.say("ada", "to end the poll")
			check.Receive(t, next)
			return false
		}
		check.Equal(t, "the old process hands its poll back", cut.Status, 200)
		check.Contains(t, check.Receive(t, next).Body, "across")
		return true
	})
}

func TestAStoppingBrokerAnswersOpenPolls(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	agent := d.WithToken(d.InviteAgent("create ada").Key)
	poll := testbed.Async(func() testbed.Response { return agent.Get("/api/agents/events?wait=55") })
	commandOwner{d}.awaitPresence("ada", "online")
	check.Equal(t, "the exit status", d.Process.Stop(syscall.SIGTERM), 0)
	// one that the broker waits for is cut off in the end
	check.Receive(t, poll).Contains(t, http.StatusOK, `"events":[]`)
}
