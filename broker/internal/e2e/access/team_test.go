package access

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/fixture"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

// The people who try each route. The objects that they try it on are ada's, unless a rule says otherwise.
const (
	firstAdmin  = "first"
	secondAdmin = "second"
	ada         = "ada"
	bob         = "bob"
	auditor     = "audrey"
	stranger    = "stranger"
)

var people = []string{stranger, bob, auditor, secondAdmin, firstAdmin, ada}

// These words are planted in ada's objects and in the shared node.
const (
	herArgument = "her-argument"
	herTool     = "her_own_tool"
	herRuntime  = "her-runtime"
	herName     = "her-name"
	outOfReach  = "out_of_reach"
)

// unseen has the planted words that a person must find in no answer.
var unseen = map[string][]string{
	stranger:    {herArgument, herRuntime, herName, outOfReach},
	bob:         {herArgument, herRuntime, herName, outOfReach, herTool},
	auditor:     {herArgument, herRuntime, herTool},
	secondAdmin: {herArgument, herRuntime, herTool},
	firstAdmin:  {herArgument, herRuntime, herTool},
	ada:         {outOfReach},
}

// team is a broker with two admins, two members and an auditor. Both members reach the node "shared", less one tool.
type team struct {
	*testbed.Broker
	web map[string]*testbed.WebClient
	ada *testbed.User
	// objects has the id for each placeholder that is in use.
	objects map[string]string
	made    int
}

func newTeam(t *testing.T) *team {
	b := testbed.NewBroker(t)
	w := &team{Broker: b, objects: map[string]string{}, ada: b.NewUser(ada, authz.Member)}
	w.web = map[string]*testbed.WebClient{
		firstAdmin: b.SignInOwner(), secondAdmin: b.NewUser(secondAdmin, authz.Admin).WebClient,
		ada: w.ada.WebClient, bob: b.NewUser(bob, authz.Member).WebClient,
		auditor: b.NewUser(auditor, authz.Auditor).WebClient, stranger: b.NewWebClient(),
	}
	w.objects["{shared}"] = w.connect(b.NewAgentDock("shared"), outOfReach, "shared-runtime").ID
	for _, member := range []string{ada, bob} {
		b.SetReach(member, admin.ScopeChange{Nodes: []string{"shared"}, Tools: []string{"!out_of_*"}})
	}
	// One of each stays, so that every list has something to give away.
	for _, kind := range []string{"{token}", "{grant}", "{call}", "{allowance}", "{her-change}"} {
		w.make(kind)
	}
	return w
}

// name returns one that is new.
func (w *team) name(prefix string) string {
	w.made++
	return fmt.Sprint(prefix, "-", w.made)
}

// connect links an AgentDock that has one more tool, and whose runtime answers every request with word.
func (w *team) connect(ad *testbed.AgentDock, tool, word string) *testbed.AgentDock {
	ad.Tools[tool] = ad.Tools["echo"]
	ad.Operations["runtime.request"] = func(context.Context, string) any {
		item := map[string]string{"id": "x", "name": word, "title": word, "path": word, "content": word}
		return map[string]any{
			"tasks": []any{item}, "task": item, "skills": []any{item}, "files": []any{item}, "file": item,
			"servers": []any{item}, "server": item, "name": word, "authorization_url": "https://idp.example/",
			"config": map[string]string{"name": "x", "command": word},
		}
	}
	ad.Connect()
	w.AwaitOnline(ad.ID, true)
	return ad
}

func (w *team) herDock() *testbed.AgentDock {
	return w.connect(w.PairAgentDock(w.ada.NewPairingCode().Code, w.name(herName)), herTool, herRuntime)
}

func (w *team) herAgentlink() string {
	dir := w.T.TempDir()
	w.objects["{folder}"] = url.QueryEscape(dir)
	must.Do(os.WriteFile(filepath.Join(dir, herRuntime), nil, 0o600))
	pairing := w.ada.NewPairingCode()
	n := &testbed.Node{Broker: w.Broker, Log: check.NewTranscript(w.T, "ada's node")}
	n.Config.StateDir = w.T.TempDir()
	n.Identity = must.Get(agentlink.Pair(w.T.Context(), agentlink.PairOptions{
		StateDir: n.Config.StateDir, Endpoint: w.URL, Code: pairing.Code, CAPin: pairing.CAPin, Name: w.name(herName),
	}))
	config := testbed.WithServers(mock.StdioServer("x", "legacy", "TOOLS", mock.Definition(herTool)))
	config.WriteShares = []string{dir}
	n.Connect(config)
	check.Eventually(w.T, "its server's tool", func() bool {
		return strings.Contains(w.ada.API(http.MethodGet, "/v1/nodes/"+n.NodeID, nil).Body, herTool)
	})
	return n.NodeID
}

// heldCall starts a job of ada's that waits for approval.
func (w *team) heldCall() (handle, id string) {
	request := admin.TokenRequest{Name: w.name(herName), ScopeSpec: authz.ScopeSpec{Approve: true}}
	handle = w.ada.NewToken(request).Fleet("fleet_call", w.fill(
		`{"tool":"task_manage","nodes":["{node}"],"wait_seconds":0,"arguments":{"a":"`+herArgument+`"}}`)).Handle
	check.Eventually(w.T, "the call waits", func() bool {
		var list api.ApprovalList
		w.ada.Manage(http.MethodGet, "/v1/approvals", nil, &list)
		at := slices.IndexFunc(list.Approvals, func(call approval.Call) bool { return call.Who == request.Name })
		if at >= 0 {
			id = list.Approvals[at].ID
		}
		return at >= 0
	})
	return handle, id
}

// change has a node describe a tool anew, and returns the id of that change.
func (w *team) change(ad *testbed.AgentDock, tool string, viewer *testbed.WebClient) (id string) {
	description := w.name("description")
	ad.Descriptions = map[string]string{tool: description}
	ad.Connect()
	check.Eventually(w.T, "the change waits", func() bool {
		var list api.ToolChangeList
		viewer.Manage(http.MethodGet, "/v1/tools/changes", nil, &list)
		for _, change := range list.Changes {
			if strings.Contains(string(change.After), strconv.Quote(description)) {
				id = change.ID
			}
		}
		return id != ""
	})
	return id
}

// make returns the id or the name of a new object for a placeholder.
func (w *team) make(placeholder string) (id string) {
	switch placeholder {
	case "{node}", "{spare-node}":
		return w.herDock().ID
	case "{agentlink}":
		return w.herAgentlink()
	case "{token}":
		var token admin.NewToken
		w.ada.Manage(http.MethodPost, "/v1/tokens", admin.TokenRequest{Name: w.name(herName)}, &token)
		return token.ID
	case "{grant}":
		name := w.name(herName)
		w.ada.Grant(w.NewOAuthClient(name))
		grants := w.Grants()
		return grants[slices.IndexFunc(grants, func(g authn.Grant) bool { return g.Name == name })].ID
	case "{job}":
		id, _ = w.heldCall()
	case "{call}":
		_, id = w.heldCall()
	case "{allowance}":
		_, id = w.heldCall()
		w.ada.Manage(http.MethodPost, "/v1/approvals/"+id+"/allow-tool", nil, nil)
	case "{her-change}":
		return w.change(w.herDock(), herTool, w.ada.WebClient)
	case "{shared-change}":
		ad := w.connect(w.NewAgentDock(w.name("lab")), "echo", "")
		return w.change(ad, "echo", w.web[firstAdmin])
	case "{sign-in}":
		browser := w.NewWebClient()
		browser.SignInAs(ada, testbed.UserPassword)
		return must.Decode[struct {
			SignIns []struct{ ID string } `json:"sign_ins"`
		}](
			browser.API(http.MethodGet, "/v1/owner", nil).Body).SignIns[0].ID
	case "{user}":
		return w.Invite(w.name("guest"), authz.Member).ID
	case "{ada}":
		return w.ada.ID
	case "{plugin}", "{spare-plugin}":
		id = strings.ReplaceAll(w.name("p"), "-", "")
		w.Install(fixture.Options{
			Name: id, NodePermissions: []string{"sync"}, Guards: []fixture.Guard{{Name: "g", Tools: []string{"none"}}},
		})
	case "{authorize}":
		return must.Get(url.Parse(w.NewOAuthClient("app").AuthorizeURL())).RawQuery
	case "{login}":
		return must.Get(url.Parse(must.Decode[struct {
			URL string `json:"verification_uri"`
		}](w.WithToken("").PostForm("/oauth/device", testbed.Form("client_id", "nexusd")).Body).URL)).RawQuery
	case "{link}":
		arguments := w.fill(`{"node_id":"{agentlink}","path":"` + herRuntime + `"}`)
		answer := w.ada.API(http.MethodPost, "/v1/tools/file_publish/call", arguments)
		return regexp.MustCompile(`https://[^"\\]+`).FindString(answer.Body)
	case "{name}":
		return w.name("new")
	default:
		w.T.Fatalf("nothing makes a %s", placeholder)
	}
	return id
}

var placeholders = regexp.MustCompile(`\{[a-z-]+\}`)

// lasting are the placeholders whose objects no rule uses up.
var lasting = []string{"{node}", "{agentlink}", "{folder}", "{shared}", "{ada}", "{plugin}", "{authorize}"}

// fill puts an object in the place of each placeholder.
func (w *team) fill(text string) string {
	return placeholders.ReplaceAllStringFunc(text, func(placeholder string) string {
		if w.objects[placeholder] == "" {
			w.objects[placeholder] = w.make(placeholder)
		}
		return w.objects[placeholder]
	})
}

// spend forgets the objects that a request may have used up.
func (w *team) spend(request string) {
	for _, placeholder := range placeholders.FindAllString(request, -1) {
		if !slices.Contains(lasting, placeholder) {
			delete(w.objects, placeholder)
		}
	}
}

// send makes a request such as "POST /v1/tokens BODY". The body of a page is a form.
func send(web *testbed.WebClient, request string) testbed.Response {
	method, rest, _ := strings.Cut(request, " ")
	target, body, _ := strings.Cut(rest, " ")
	if method == http.MethodGet || strings.HasPrefix(target, "/v1/") || strings.HasPrefix(target, "/internal/") {
		return web.API(method, target, body)
	}
	return web.PostForm(target, must.Get(url.ParseQuery(body+"&csrf_token="+web.CSRF)))
}

func refused(resp testbed.Response) bool {
	statuses := []int{http.StatusUnauthorized, http.StatusForbidden, http.StatusNotFound, http.StatusConflict}
	return slices.Contains(statuses, resp.Status) || strings.HasPrefix(resp.Header.Get("Location"), "/console/sign-in")
}
