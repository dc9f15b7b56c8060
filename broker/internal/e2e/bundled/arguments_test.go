package bundled

import (
	"encoding/json"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestBundledToolsReadQuotedValuesAndRefuseStraysOnAChange(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	const added = `"toolCallId":"c","sessionId":"s","chatInput":"hi"`
	const document = `"target":"markdown","path":"recall/docs/a.md"`
	d.Call("recall_write", `{`+document+`,"action":"create","content":"kept","confirmed":"true",`+added+`}`).Text(t)
	d.Call(notesTool, `{"action":"write","path":"a.md","content":"kept","confirmed":"true",`+added+`}`).Text(t)

	const remove = `{` + document + `,"action":"delete","confirmed":"true"`
	d.Call("recall_write", remove+`,"dry_run":"true"}`).Text(t)
	d.Call("recall_write", must.Encode(remove+`,"dry_run":"True"}`)).Text(t)
	for tool, arguments := range map[string]string{
		"recall_write": remove, notesTool: `{"action":"delete","path":"a.md","confirmed":true`,
		"recall_maintain":          `{"action":"reindex"`,
		"workflow_template_manage": `{"action":"retire","template_id":"a","template_version":"1"`,
	} {
		d.Call(tool, arguments+`,"dryRun":true}`).Fails(t, "dryRun", "Nothing was run")
		check.Contains(t, d.Call("fleet_call", `{"tool":"`+tool+`","arguments":`+arguments+`,"dryRun":true}}`).Body,
			"dryRun", "Nothing was run")
	}
	d.Call(notesTool, `{"action":"delete","path":"a.md","confirmed":true,"dry_run":true}`).Fails(t, "dry_run")
	check.Contains(t, d.Call(notesTool, `{"action":"read","path":"a.md","max_bytes":"999","stray":1}`).Text(t), "kept")
	check.Contains(t, d.RecallRead("recall/docs/a.md"), "kept")

	d.InviteAgent("create bob")
	agent := d.WithToken(d.InviteAgent("create ada").Key)
	agent.URL += "/api"
	agent.Call("send_message", `{"to":"bob","text":"5",`+added+`}`).Text(t)
	agent.Call("send_message", `{"to":"bob","text":"5","draft":true}`).Fails(t, "draft", "Nothing was run")

	reader := d.WithToken(d.NewToken("reader --read-only"))
	reader.Call("recall_write", remove+`}`).Fails(t, "FORBIDDEN")
	reader.Call("recall_write", must.Encode(remove+`}`)).Fails(t, "FORBIDDEN")
	careful := d.WithToken(d.NewToken("careful --approve"))
	careful.Call("recall_write", remove+`,"dryRun":true}`).Fails(t, "dryRun")
	held := careful.CallAsync("fleet_call",
		`{"tool":"recall_write","arguments":`+must.Encode(remove+`,"node_id":"n",`+added+`}`)+`}`)
	var waiting []struct {
		ID        string
		Arguments any
	}
	check.Eventually(t, "a call that waits", func() bool {
		must.Do(json.Unmarshal([]byte(d.Sh("nexusd approval list --json")), &waiting))
		return len(waiting) == 1
	})
	check.Equal(t, "what the owner sees", must.Encode(waiting[0].Arguments),
		`{"action":"delete","confirmed":true,"path":"recall/docs/a.md","target":"markdown"}`)
	d.Sh("nexusd approval allow " + waiting[0].ID)
	check.Contains(t, check.Receive(t, held).Text(t), `"ok":1`)
	d.Call("recall_read", `{"path":"recall/docs/a.md"}`).Fails(t)
}
