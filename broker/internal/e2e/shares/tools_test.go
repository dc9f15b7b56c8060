package shares

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func content(path ...string) string {
	data, _ := os.ReadFile(filepath.Join(path...)) // a missing file has none
	return string(data)
}

func TestOnlyAWritableShareBringsWritingTools(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	reading, writing := t.TempDir(), t.TempDir()
	n := b.NewNode("n", agentlink.Config{Shares: []string{reading}})
	check.Contains(t, b.ToolNames(), "file_find")
	check.Lacks(t, b.ToolNames(), "file_write", "file_upload")

	n.Restart(agentlink.Config{Shares: []string{reading}, WriteShares: []string{writing}})
	check.Eventually(t, "file_write", func() bool { return strings.Contains(b.ToolNames(), "file_write") })
	check.Contains(t, b.Call("list_dir", "{}").Text(t),
		`"shares":[{"path":"`+reading+`","writable":false},{"path":"`+writing+`","writable":true}]`)
	check.Contains(t, b.Call("file_write", `{"path":"new/a.txt","content":"abc"}`).Text(t),
		`"path":"`+writing+`/new/a.txt","size_bytes":3,"sha256":"ba7816bf8f01cfea`)
	for arguments, problem := range map[string]string{
		`{"path":"new/a.txt","content":"x"}`:                                "set overwrite",
		`{"path":"new/a.txt","content":"x","overwrite":true,"append":true}`: `no argument "append"`,
		`{"path":"new/a.txt","overwrite":true}`:                             "content are required",
		`{"path":"new/a.txt","content":5}`:                                  "content must be a string",
		`{"path":"new/a.txt","content":"x","overwrite":"yes"}`:              "overwrite must be true or false",
		`{"path":"` + reading + `/b.txt","content":"x"}`:                    "the writable folders are " + writing,
	} {
		b.Call("file_write", arguments).Fails(t, problem)
	}
	check.Equal(t, "after the refusals", content(writing, "new/a.txt"), "abc")
	b.Call("file_write", `{"path":"new/a.txt","content":"","overwrite":"true"}`).Text(t)
	check.Equal(t, "size", must.Get(os.Stat(writing+"/new/a.txt")).Size(), 0)
}

func TestReadOnlyAndApprovalGovernWriting(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	dir := t.TempDir()
	b.NewNode("n", agentlink.Config{WriteShares: []string{dir}})
	const arguments = `{"path":"a.txt","content":"one\ntwo needle\n"}`
	reader := b.ScopedToken("reader", authz.ScopeSpec{ReadOnly: true})
	check.Lacks(t, reader.ToolNames(), "file_write", "file_upload")
	check.Equal(t, "the reader wrote", reader.Call("file_write", arguments).Succeeded(), false)

	careful := b.NewApprovalToken("careful")
	written := careful.CallAsync("file_write", arguments)
	waiting := b.AwaitApprovals(1)[0]
	check.Equal(t, "before the approval", content(dir, "a.txt"), "")
	b.Manage(http.MethodPost, "/v1/approvals/"+waiting.ID+"/allow", nil, nil)
	check.Receive(t, written).Text(t)
	for _, c := range []testbed.Client{reader, careful} {
		check.Contains(t, c.Call("file_find", `{"name":"*.txt","contains":"needle"}`).Text(t),
			`{"path":"`+dir+`/a.txt","line":2,"text":"two needle"}`)
	}
}

func TestFindIsPaged(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	dir := t.TempDir()
	must.Do(os.WriteFile(dir+"/log", []byte(strings.Repeat("line\n", 150)), 0o600))
	b.NewNode("n", agentlink.Config{Shares: []string{dir}})
	type page struct {
		Matches []struct{ Line int }
		Next    string `json:"next_cursor"`
	}
	first := must.Decode[page](b.Call("file_find", `{"contains":"line"}`).Text(t))
	second := must.Decode[page](b.Call("file_find", `{"contains":"line","cursor":"`+first.Next+`"}`).Text(t))
	check.Equal(t, "pages", [3]int{len(first.Matches), len(second.Matches), second.Matches[0].Line},
		[3]int{100, 50, 101})
	check.Equal(t, "the last page's cursor", second.Next, "")
	b.Call("file_find", `{}`).Fails(t, "name or contains")
	b.Call("file_find", `{"name":"*","text":"line"}`).Fails(t, `no argument "text"`)
}

func TestAgentlinksOwnFilesAreNeverWritten(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.Sh(`mkdir bin && cp "$(command -v agentlink)" bin/ && echo A=1 > keys.env`)
	d.WriteFile("mcp.json", `{"mcpServers":{"s":{"command":"true","envFile":"`+d.Home()+`/keys.env"}}}`)
	d.Pair("n")
	d.Start("env AGENTLINK_SHARE_WRITE=" + d.Home() + " bin/agentlink run --share-hidden --mcp-config mcp.json")
	check.Eventually(t, "file_write", func() bool { return strings.Contains(d.ToolNames(), "file_write") })
	d.Sh("rm keys.env")
	write := func(path string) testbed.CallResult {
		return d.Call("file_write", `{"path":"`+path+`","content":"x","overwrite":true}`)
	}
	for _, path := range []string{"bin/agentlink", "mcp.json", "keys.env", "state/identity.json", "state/new"} {
		write(path).Fails(t, "private to agentlink")
	}
	write(".profile").Fails(t, "never written")
	write("bin/other").Text(t)
	check.Contains(t, d.Sh("agentlink status"), "Share   "+d.Home()+" (writable)")
	check.Contains(t, d.Sh("agentlink status --json"), `"writable": true`)
	check.Contains(t, d.ShFails("agentlink run --share-write ''"), "is empty")
}
