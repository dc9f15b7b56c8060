package console

import (
	"html"
	"net/http"
	"os"
	"testing"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/wire"
)

func TestAMembersTextAndFilesNeverBecomePartOfAnAdminsPage(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	root, ada := b.SignInOwner(), b.NewUser("ada", authz.Member)
	var shown []string
	markup := func(place string) string {
		text := `"><planted ` + place + `>`
		shown = append(shown, html.EscapeString(text))
		return text
	}

	dir, tool := t.TempDir(), mock.Renamed(mock.Echo, "hers", false)
	files := []string{markup("file") + ".html", "picture.svg"}
	for _, name := range files {
		must.Do(os.WriteFile(dir+"/"+name, []byte("<script>planted()</script>"), 0o600))
	}
	tool.Description = markup("tool")
	tool.InputSchema = []byte(must.Encode(map[string]any{"type": "object", "properties": map[string]any{
		"choice": map[string]any{"type": "string", "description": markup("hint"), "enum": []string{markup("option")}},
	}}))
	node := b.PairWith(ada.NewPairingCode(), "desk", b.URL).
		Connect(agentlink.Config{Shares: []string{dir}, Tools: []agentlink.Tool{tool}}).NodeID
	ada.Manage(http.MethodPatch, "/v1/nodes/"+node,
		fleet.Change{Name: new(markup("node")), Description: new(markup("description"))}, nil)
	b.ChangeNode(node, fleet.Change{Shared: new(true)})
	ada.Grant(b.NewOAuthClient(markup("client")))
	token := ada.NewToken(admin.TokenRequest{Name: markup("token"), ScopeSpec: authz.ScopeSpec{Approve: true}})
	go token.CallModern(t.Context(), "hers", `{"node_id":"`+node+`"}`)
	b.AwaitApprovals(1)

	pages := walk(t, root)
	check.Contains(t, allOf(pages), shown...)
	// The second is a call's progress without the message, which is hers.
	checkNoPageHas(t, pages, "<planted", "<bdi>0</bdi>")

	for _, name := range files {
		link := root.Submit("/console/files?node="+node, "do", "download", "path", name).Header.Get("Location")
		file := root.Get(link)
		file.Contains(t, http.StatusOK, "planted()")
		check.Contains(t, file.Header.Get("Content-Disposition"), "attachment;")
		check.Equal(t, "its policy", file.Header.Get("Content-Security-Policy"), "default-src 'none'; sandbox")
		check.Equal(t, "sniffing", file.Header.Get("X-Content-Type-Options"), "nosniff")
	}
}

func TestAMemberAuthorizesAServerOnTheirPersonalNode(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	ada := b.NewUser("ada", authz.Member)
	studio := newAgentDockRuntime(b.Client, ada.NewPairingCode().Code, "studio")
	studio.answers.Store("POST /mcp/oauth/callback  ", `{"accepted":true}`)
	studio.Connect()
	ada.Submit("/console/mcp/server?name=wiki&node="+studio.ID, "do", "authorize").
		Contains(t, http.StatusOK, "Authorize an MCP server")
	b.NewWebClient().Get(wire.OAuthCallbackURL("", studio.ID)+"?state=s&code=c").
		Contains(t, http.StatusOK, "The node has the provider's answer")
}
