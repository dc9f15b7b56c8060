package e2e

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

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

// said is one message of a conversation.
type said struct{ From, Text string }

// chatOwner is the owner's side of a conversation, by whatever means.
type chatOwner interface {
	// say returns once the message is stored.
	say(agent, text string)
	awaitPresence(agent, presence string)
	// awaitConversation demands that the agent's thread shows these messages, and no others.
	awaitConversation(agent string, want []said)
}

func TestAPastedPromptHoldsAConversationThroughKills(t *testing.T) {
	t.Parallel()
	h := newSteadyHub(t)
	converseThroughKills(t, h, commandOwner{h}, h.invite("create ada"))
}

// converseThroughKills kills the listener and the broker at each stage of a message's way.
func converseThroughKills(t *testing.T, h *hub, owner chatOwner, made invitation) {
	var conversation []said
	s, name := paste(t, made), made.Name
	say := func(text string) {
		owner.say(name, text)
		conversation = append(conversation, said{"owner", text})
	}
	answer := func(to liveEvent, text string) {
		s.sh(s.reply(to, text))
		conversation = append(conversation, said{name, text})
	}
	owner.awaitPresence(name, "connecting")
	contains(t, s.refused(s.check()), "Not listening")

	l := s.listen()
	owner.awaitPresence(name, "online")
	contains(t, s.sh(s.check()), "Listening")
	running := s.sh("ps -A -ww -o args")
	contains(t, running, h.url+"/api/agents/events")
	lacks(t, running, made.Key)
	const tricky = `Hello, "cursor":99 "events":[] \n $(id) 'é' 200`
	say(tricky)
	got := l.mail(tricky)
	answer(got.Events[0], tricky)

	// The listener is killed while it waits.
	l = s.listen(got.Cursor)
	owner.awaitPresence(name, "online")
	l.kill()
	owner.awaitPresence(name, "connecting")
	say("Second")
	say("Third")
	contains(t, s.refused(s.check()), "Not listening")
	got = s.listen().mail("Second", "Third")
	answer(got.Events[0], "Second answer")

	// The session is lost halfway through its mail, and the next one starts over.
	got = s.listen().mail("Second", "Third")
	equal(t, "redelivered", got.Redelivered, 2)
	contains(t, s.refused(s.reply(got.Events[0], "Second answer, reworded")), "already sent")
	answer(got.Events[1], "Third answer")

	// The broker is killed under an open poll.
	l = s.listen(got.Cursor)
	owner.awaitPresence(name, "online")
	h.crashBroker()
	say("Fourth")
	got = l.mail("Fourth")
	answer(got.Events[0], "Fourth answer")

	// It is killed with a message waiting, and a listener that confirms during the outage is killed too.
	say("Fifth")
	h.broker.end(syscall.SIGKILL)
	l = s.listen(got.Cursor)
	l.output.await(t, "curl: ")
	l.kill()
	l = s.listen()
	h.startBroker()
	contains(t, s.sh(s.reply(got.Events[0], "Fourth answer")), `"duplicate":true`)
	got = l.mail("Fifth")
	equal(t, "redelivered", got.Redelivered, 0)
	answer(got.Events[0], "Fifth answer")
	owner.awaitConversation(name, conversation)

	files := filepath.Join(s.home, ".nexusd", "agents")
	state := filepath.Join(files, name+".json")
	equal(t, "files with the key", fmt.Sprint(filesWith(s.home, made.Key)), "["+state+"]")
	equal(t, "the modes", fmt.Sprint(value(os.Stat(files)).Mode(), value(os.Stat(state)).Mode()),
		"drwx------ -rw-------")
	saved := decode[map[string]string](string(value(os.ReadFile(state))))
	contains(t, saved["presence_id"], "presence_")
	equal(t, "the saved cursor is the last confirmed", saved["cursor"], "7")
	note := s.block("markdown", "")
	contains(t, note, s.block("sh", `^sh \S+ listen$`), s.check())
	lacks(t, note, made.Key)
}

func TestAPastedPromptUsesTheVaultAndKeepsTextAsText(t *testing.T) {
	t.Parallel()
	h := newSteadyHub(t)
	s, owner := paste(t, h.invite("create ada")), commandOwner{h}
	s.refused(`env HOME=/dev/null sh <<'END'` + "\n" + s.block("sh", "END_OF_STATE") + "\nEND")
	equal(t, "copies of the key after a set-up that failed", len(filesWith(s.home, s.Key)), 1)
	owner.say("ada", "Deploy it")
	got := s.listen().mail("Deploy it")
	const name, secret = `the "deploy" key/é $(id)`, `planted "value" \n $HOME 200`
	use := s.block("sh", `^sh \S+ with`, "NAME", name, "VARIABLE", "TOKEN", "COMMAND", "printenv TOKEN")
	contains(t, s.refused(use), "need-key")

	text := "\"a\" \\ \\n %s `id` $(id) & é\n\n\tindented\n[[need-key: " + name + "]]\n" + strings.Repeat("long ",
		50_000)
	must(os.WriteFile(filepath.Join(s.home, "reply.sh"), []byte(s.reply(got.Events[0], text)), 0o600))
	s.sh("sh reply.sh")
	owner.awaitConversation("ada", []said{{"owner", "Deploy it"}, {"ada", text}})
	_, lend, _ := strings.Cut(h.sh("nexusd chat read ada"), "To lend that key: ")
	contains(t, h.sh(`printf '\357\273\277%s\r\n' '`+secret+`' | `+lend), "for ada")
	contains(t, s.sh(s.block("sh", `^sh \S+ keys$`)), encode(name))
	equal(t, "the value", s.sh(use), secret+"\n")
	log := h.broker.output
	h.crashBroker()
	contains(t, h.sh("nexusd audit --action live.vault.pull --who ada"), name)

	got.Events[0].ID = 0
	contains(t, s.refused(s.reply(got.Events[0], "It is "+secret)), "SECRET_IN_MESSAGE")
	contains(t, s.refused(s.reply(got.Events[0], "It is "+s.Key)), "an agent key")
	lacks(t, log.String()+h.broker.output.String()+h.sh("nexusd audit; nexusd vault list; nexusd vault list --json"),
		"planted", s.Key)
	equal(t, "secrets on disk", len(h.onDisk("planted"))+len(h.onDisk(s.Key)), 0)
	contains(t, h.refused("nexusd vault set k=v"), "standard input")
	contains(t, h.refused("nexusd vault set k --agent ''"), "empty")
	contains(t, h.sh("nexusd vault remove '"+name+"'; nexusd vault list"), "The vault is empty")

	// A newer listener ends the older, and revoking ends that.
	older := s.listen(got.Cursor)
	owner.awaitPresence("ada", "online")
	newer := s.listen()
	equal(t, "the older listener", older.wait(), 1)
	contains(t, older.output.String(), "has taken over")
	owner.awaitPresence("ada", "online")
	h.sh("nexusd agent revoke ada")
	equal(t, "the newer listener", newer.wait(), 1)
	contains(t, newer.output.String(), "Stop listening")
}

func TestAnAgentsKeyOpensItsOwnEndpointInBothErasAndNothingElse(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	h.invite("create bob")
	agent := h.as(h.invite("create ada").Key)
	for _, path := range []string{"/mcp", "/nodes/x/y/mcp", "/v1/pairing-codes", "/v1/tools/agentdock_context/call"} {
		equal(t, path, agent.do(http.MethodPost, path, rpc("1", "tools/list", "{}")).status, 401)
	}
	lacks(t, h.names(), "send_message")
	agent.url += "/api"
	equal(t, "an MCP token", agent.as(h.token).post(rpc("1", "tools/list", "{}")).status, 401)
	equal(t, "its tools", agent.allNames(), "list_contacts read_thread send_message")

	h.sh("nexusd chat group 'the team' ada bob")
	following := h.start("nexusd chat read 'the team' --follow")
	for _, version := range []string{"2025-03-26", "2025-11-25", "2026-07-28"} {
		client := agent.sdkSession(version, nil)
		sdkText(t, client, &sdk.CallToolParams{
			Name:      "send_message",
			Arguments: map[string]string{"to": "owner", "thread": "the team", "text": "by " + version},
		})
		following.output.await(t, "by "+version)
		contains(t, sdkText(t, client, &sdk.CallToolParams{
			Name: "read_thread", Arguments: map[string]string{"thread": "the team"},
		}), "by "+version)
	}
	equal(t, "following ends", following.end(syscall.SIGINT), 0)
	equal(t, "messages followed", strings.Count(following.output.String(), "by 20"), 3)
	contains(t, h.sh("nexusd chat list"), "ada: by 2026-07-28")
	contains(t, h.sh("nexusd chat delete 'the team'; nexusd chat list"), "no thread yet")
	h.invite("rekey ada")
	equal(t, "the old key", agent.post(rpc("1", "tools/list", "{}")).status, 401)
}

func TestARestartOfLiveStrandsNoPoll(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	agent, owner := h.as(h.invite("create ada").Key), commandOwner{h}
	poll := func() <-chan response {
		done := async(func() response { return agent.get("/api/agents/events?wait=55") })
		owner.awaitPresence("ada", "online")
		return done
	}
	// A send is held open in the old process, and lands while a poll waits in the new one.
	// The broker gives it 5 s, which a slow machine can use up.
	tries := 0
	eventually(t, "a send that outlasts a restart", func() bool {
		body, rest := io.Pipe()
		defer rest.Close()
		sent := async(func() error {
			return api.Client{DataDir: h.dataDir}.Do(context.Background(), http.MethodPost, "/v1/chat/messages", body,
				new(any))
		})
		value(io.WriteString(rest, `{"to": "ada", `))
		tries++
		eventually(t, "its start", func() bool {
			return strings.Count(h.sh("nexusd audit"), "POST /v1/chat/messages") == tries
		})
		old := poll()
		h.sh("nexusd plugin restart live")
		cut := receive(t, old)
		next := poll()
		_, _ = io.WriteString(rest, `"text": "across"}`) // the send's error says more
		must(rest.Close())
		if receive(t, sent) != nil {
			owner.say("ada", "to end the poll")
			receive(t, next)
			return false
		}
		equal(t, "the old process hands its poll back", cut.status, 200)
		contains(t, receive(t, next).body, "across")
		return true
	})
}

func TestAStoppingBrokerAnswersOpenPolls(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	agent := h.as(h.invite("create ada").Key)
	poll := async(func() response { return agent.get("/api/agents/events?wait=55") })
	commandOwner{h}.awaitPresence("ada", "online")
	equal(t, "the exit status", h.broker.end(syscall.SIGTERM), 0)
	receive(t, poll).says(t, http.StatusOK, `"events":[]`) // one that the broker waits for is cut off in the end
}
