package bundled

import (
	"net/http"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"filippo.io/age"

	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func inviteAgent(user *testbed.User, name string) (made testbed.AgentInvitation) {
	user.Manage(http.MethodPost, "/v1/agents", object{"name": name}, &made)
	return made
}

func TestPastedPromptsOfTwoPeopleTalkThroughARenameAndARemoval(t *testing.T) {
	t.Parallel()
	d := newDaemonOnFixedPort(t)
	d.InitOwner()
	ben := d.NewUser(`"Ben O'Neil" --role member`)
	ada, codex := newAgentSession(t, d.InviteAgent("create ada")), newAgentSession(t, inviteAgent(ben, "codex"))
	ask := "echo Question | sh ~/.nexusd/agents/codex.sh send ada@admin"
	check.Contains(t, codex.ShFails(ask), "does not allow")
	d.Sh("nexusd chat allow ben-o-neil --agent ada")
	listening := ada.listen()
	codex.Sh(ask)
	got := listening.awaitEvents("Question")
	check.Contains(t, listening.Output.String(), `"from":"codex@ben-o-neil"`, "none of your owner's authority")
	ada.Sh(ada.reply(got.Events[0], "Answer"))
	d.CrashAndRestart()
	answer := codex.listen().awaitEvents("Answer")
	check.Equal(t, "the sender", answer.Events[0].From, "ada@admin")

	d.Sh(`nexusd user edit "Ben O'Neil" --name ben`)
	check.Contains(t, d.Sh("nexusd chat read ada+codex@ben"), "codex@ben, ", "Question", "Answer")

	poll := testbed.Async(func() testbed.Response {
		return agentClient(d.Client, codex.Key).Get("/agents/events?wait=60")
	})
	check.Eventually(t, "codex is online", func() bool {
		return must.Decode[struct{ Presence string }](agentClient(d.Client, codex.Key).Get("/agents/me").Body).
			Presence == "online"
	})
	d.Sh("nexusd user disable ben")
	check.Equal(t, "the open poll succeeded", (<-poll).Status == http.StatusOK, false)
	check.Contains(t, d.ShFails("nexusd chat send ada+codex@ben Hello"), "does not allow")
	d.Sh("nexusd user enable ben")
	d.Sh("nexusd chat send ada+codex@ben Hello")
	codex.listen(answer.Cursor).awaitEvents("Hello")

	d.Sh("nexusd user remove ben")
	agentClient(d.Client, codex.Key).Get("/agents/me").Contains(t, http.StatusUnauthorized)
	namesake := d.NewUser("ben --role member")
	namesake.API(http.MethodGet, "/v1/chat/threads", nil).Contains(t, http.StatusOK, `"threads":[]`)
	namesake.API(http.MethodPost, "/v1/chat/messages", object{"to": "ada@admin", "text": "x"}).
		Contains(t, http.StatusNotFound, "does not allow")
	check.Contains(t, d.Sh("nexusd chat read ada+codex@removed:ben"), "Question", "Answer", "Hello")
}

func TestOnlyCredentialsAndNodesOfOnesOwnMakingReachNotes(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.InitOwner()
	ben := d.NewUser("ben --role member")
	own := ben.NewToken(admin.TokenRequest{Name: "laptop"})
	own.Call(notesTool, notesWriting).Text(t)
	check.Contains(t, own.Call(notesTool, notesReading).Text(t), "platypustext")
	d.Call(notesTool, notesReading).Fails(t, "PRIVATE_NOTE_NOT_FOUND")
	check.Contains(t, d.ShFails("nexusd call "+notesTool+" '"+notesReading+"'"), "no private note")

	delegated := d.WithToken(d.NewToken("given --user ben"))
	check.Lacks(t, delegated.ListTools(), notesTool)
	check.Equal(t, "a token that the admin made", delegated.Call(notesTool, notesReading).Succeeded(), false)

	const read, request = "POST /v1/private-notes/read", `{"path":"notes/quokkafolder/wombattitle.md"}`
	node := d.PairAgentDock(ben.NewPairingCode().Code, "bens")
	d.Callback(node.Client, read, request, http.StatusForbidden)
	grant := object{"allow": []string{"notes.private"}}
	ben.Manage(http.MethodPatch, "/v1/nodes/bens", grant, nil)
	d.Callback(node.Client, read, request, http.StatusOK, "platypustext")
	d.Sh("nexusd node share bens") // from now on others can run its tools, and so read its token
	d.Callback(node.Client, read, request, http.StatusForbidden)
	given := d.NewAgentDock("given", "--user ben")
	ben.API(http.MethodPatch, "/v1/nodes/given", grant).Contains(t, http.StatusForbidden, "pair it again")
	d.Callback(given.Client, read, request, http.StatusForbidden)
	d.CheckNoNoteLeaked()
}

func TestARestoreGivesEachPersonTheirOwnDataBack(t *testing.T) {
	testbed.NeedsOneBroker(t, "it deletes the data directory, and restores into it")
	t.Parallel()
	d := newDaemonOnFixedPort(t)
	d.InitOwner()
	ben := d.NewUser("ben --role member")
	bens, codex := ben.NewToken(admin.TokenRequest{Name: "laptop"}), inviteAgent(ben, "codex")
	bens.Call(notesTool, notesWriting).Text(t)
	ben.Manage(http.MethodPut, "/v1/vault/key", object{"value": "the-value-of-ben"}, nil)
	ben.Manage(http.MethodPut, "/v1/chat/people/admin", object{"all_agents": true}, nil)
	d.Sh("nexusd chat send codex@ben Before")

	const passphrase = "NEXUS_BACKUP_PASSPHRASE='a passphrase for the test' "
	d.Sh(passphrase + "nexusd backup b && nexusd user remove ben")
	d.Process.Stop(syscall.SIGTERM)
	d.Sh(`rm -r "$NEXUS_DATA_DIR" && ` + passphrase + "nexusd restore b")
	d.StartBroker()

	check.Contains(t, bens.Call(notesTool, notesReading).Text(t), "platypustext")
	check.Contains(t, d.ShFails("nexusd call "+notesTool+" '"+notesReading+"'"), "no private note")
	d.Sh("nexusd chat send codex@ben After")
	agent := agentClient(d.Client, codex.Key)
	agent.Get("/agents/events?wait=0").Contains(t, http.StatusOK, "Before", "After")
	agent.Get("/agents/vault/pull/key").Contains(t, http.StatusOK, "the-value-of-ben")
	agentClient(d.Client, d.InviteAgent("create codex").Key).Get("/agents/vault/pull/key").
		Contains(t, http.StatusNotFound)
}

func TestOnlyTheFirstUserChoosesTheirNotesKeyFile(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	first := d.SignInOwner()
	ann := d.NewUser("ann --role admin")
	path := filepath.Join(t.TempDir(), "key.txt")
	must.Do(os.WriteFile(path, []byte(must.Get(age.GenerateX25519Identity()).String()), 0o600))
	const settings = "/v1/plugins/notes/settings?confirmed=true"
	ann.API(http.MethodPatch, settings, object{"identity_file": path}).Contains(t, http.StatusForbidden, "only they")
	first.Manage(http.MethodPatch, settings, object{"identity_file": path}, nil)
	ann.API(http.MethodPatch, settings, object{"identity_file": nil}).Contains(t, http.StatusForbidden, "only they")
	ann.Manage(http.MethodPatch, "/v1/plugins/live/settings", object{"loop_cap": 5}, nil)
	ann.API(http.MethodPatch, "/v1/plugins/live/settings", object{"keep_days": 5}).
		Contains(t, http.StatusBadRequest, "each person's messages")
}
