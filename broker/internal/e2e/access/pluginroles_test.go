package access

import (
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/coder/websocket"
	"google.golang.org/protobuf/proto"

	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/fault"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
)

// The kinds of thing that a bundled plugin offers.
const (
	// private is data that each user has for themselves.
	private = callers
	// shared needs a permission, which ada has and bob has not.
	shared = admins + " " + ada
)

// pluginRules say who may use each page, command and tool of the bundled plugins, and each route that bundledRules
// opens to members. The first that matches counts.
var pluginRules = []struct{ pattern, who string }{
	{`page (Private notes|Live|Agents|Vault)`, private},
	{`page (Recall|Experience cards|Import & export|Vector recall|Evolution records|Workflow)`, shared},
	{`page (Embeddings|Stage 3|Settings: Notifications)`, admins},

	{`command (notes (export|identity)|agent (create|list|rekey|revoke)|vault (list|remove|set))`, private},
	{`command chat (delete|group|list|read|send|allow|stop|people)`, private},
	{`command (recall (export|import)|evolution (list|show))`, shared},
	{`command (recall purge|vector (rebuild|status|test)|evolution (history|remove|run|test))`, admins},
	{`command notify (add|list|remove|test)`, admins},

	{`route (notes|live)`, private},
	{`route (recall|workflow|evolution)`, shared},

	{`tool (agentdock_context|fleet_call|fleet_copy|fleet_result|fleet_tools)`, callers},
	{`tool private_note_manage`, private},
	{`tool (recall_(maintain|read|search|write)|workflow_template_manage)`, shared},
}

// office is the real nexusd with the people of a team. Ada has private data, whose names are testbed.PrivateWords.
type office struct {
	*testbed.Daemon
	web     map[string]*testbed.WebClient
	plugins []pluginhost.Info
}

func newOffice(t *testing.T) *office {
	d := testbed.NewDaemon(t)
	o := &office{Daemon: d, plugins: must.Decode[[]pluginhost.Info](d.Sh("nexusd plugin list --json"))}
	o.web = map[string]*testbed.WebClient{firstAdmin: d.SignInOwner(), stranger: d.WithToken("").NewWebClient()}
	for name, flags := range map[string]string{
		secondAdmin: "--role admin", auditor: "--role auditor", bob: "--role member",
		ada: "--role member --permission recall.write,workflow.write,evolution.write,vector.write,notify.write",
	} {
		o.web[name] = d.NewUser(name + " " + flags).WebClient
	}
	her := o.web[ada]
	her.Manage(http.MethodPost, "/v1/tools/private_note_manage/call", `{"action":"write","confirmed":true,`+
		`"category":"quokkafolder","title":"Wombattitle","summary":"numbatsummary","content":"platypustext"}`, nil)
	var agent testbed.AgentInvitation
	her.Manage(http.MethodPost, "/v1/agents", `{"name":"dingotag"}`, &agent)
	her.Manage(http.MethodPut, "/v1/vault/quokkafolder", `{"value":"platypustext"}`, nil)
	d.WithToken(agent.Key).Get("/api/agents/vault/pull/quokkafolder").Contains(t, http.StatusOK, "platypustext")
	return o
}

// tryAll fails unless exactly the people of a thing's rule get through, and only ada is shown her private data.
func (o *office) tryAll(thing string, try func(person string) (opened bool, answer string)) {
	for _, rule := range pluginRules {
		if regexp.MustCompile("^(" + rule.pattern + ")$").MatchString(thing) {
			o.tryAs(thing, rule.who, try)
			return
		}
	}
	o.T.Errorf("the %s has no rule in pluginRules", thing)
}

func (o *office) tryAs(what, who string, try func(person string) (opened bool, answer string)) {
	for _, person := range people {
		opened, answer := try(person)
		if want := slices.Contains(strings.Fields(who), person); opened != want {
			o.T.Errorf("%s opens for %s: %t, and should: %t (%.120s)", what, person, opened, want, answer)
		}
		for _, word := range testbed.PrivateWords {
			if person != ada && strings.Contains(answer, word) {
				o.T.Errorf("%s shows %s the word %q", what, person, word)
			}
		}
	}
}

// request counts a 404 as open, since it is tried with ids that nothing has.
func (o *office) request(request string) func(string) (bool, string) {
	return func(person string) (bool, string) {
		resp := send(o.web[person], request)
		must.Do(resp.Err)
		return !refused(resp) || resp.Status == http.StatusNotFound || resp.Status == http.StatusConflict, resp.Body
	}
}

func TestEachRoleOnEachRouteAndPageOfAPlugin(t *testing.T) {
	t.Parallel()
	o := newOffice(t)
	for _, plugin := range o.plugins {
		for _, page := range plugin.Pages {
			o.tryAll("page "+page.GetTitle(), o.request("GET "+page.GetPath()+"?wait=yes"))
			o.tryAll("page "+page.GetTitle(), o.request("POST "+page.GetPath()+" do=nothing"))
		}
		for _, route := range plugin.Routes {
			pattern := route.GetPattern()
			isPage := func(page *pb.Page) bool { return page.GetPath() == strings.TrimSuffix(pattern, "/") }
			if slices.ContainsFunc(plugin.Pages, isPage) {
				continue
			}
			try := o.request(regexp.MustCompile(`\{.*?\}`).ReplaceAllString(pattern, "x") + "?wait=0")
			switch rule := strings.Fields(bundledRule(pattern)); {
			case slices.Contains(rule, "member"):
				o.tryAll("route "+plugin.Name, func(person string) (bool, string) {
					opened, answer := try(person)
					return opened, pattern + " " + answer
				})
			case slices.Contains(rule, "owner"):
				o.tryAs(pattern, admins, try)
			default:
				o.tryAs(pattern, nobody, try)
			}
		}
	}
	for _, target := range []string{"/v1/audit?limit=10000", "/console/activity"} {
		o.tryAs(target, signedIn, o.request("GET "+target))
	}
	check.Contains(t, send(o.web[ada], "GET /v1/audit?limit=10000").Body, "dingotag", "quokkafolder")
	check.Equal(t, "a search for her agent", strings.TrimSpace(o.Sh("nexusd audit --json --who dingotag")), "[]")
	for _, plugin := range o.plugins {
		o.tryAs(plugin.Name, inspectors, o.request("GET /v1/plugins/"+plugin.Name))
		o.tryAs(plugin.Name+"'s log", admins, o.request("GET /v1/plugins/"+plugin.Name+"/logs"))
	}
}

func TestNobodyElseFindsHerPrivateObjectsByTheirIDs(t *testing.T) {
	t.Parallel()
	o, tried := newOffice(t), 0
	her := o.web[ada]
	her.Manage(http.MethodPost, "/v1/chat/messages", `{"to":"dingotag","text":"numbatsummary"}`, nil)
	var chat struct{ Threads []struct{ ID string } }
	her.Manage(http.MethodGet, "/v1/chat/threads", nil, &chat)
	ids := map[string]string{"{agent}": "dingotag", "{name...}": "quokkafolder", "{thread}": chat.Threads[0].ID}
	state := func() (all string) {
		for _, target := range []string{"/v1/agents", "/v1/vault", "/v1/chat/threads"} {
			all += send(her, "GET "+target).Body
		}
		return all
	}
	before := state()
	for _, plugin := range o.plugins {
		for _, route := range plugin.Routes {
			pattern := route.GetPattern()
			placeholder := regexp.MustCompile(`\{.*?\}`).FindString(pattern)
			// Users' names are no secret.
			if !plugin.PerUser || bundledRule(pattern) != "member" || placeholder == "" || placeholder == "{person}" {
				continue
			}
			if tried++; ids[placeholder] == "" {
				t.Fatalf("ada has nothing for %s", pattern)
			}
			at := func(id string) string { return strings.Replace(pattern, placeholder, id, 1) + "?wait=0" }
			for _, person := range people[:slices.Index(people, ada)] {
				hers, none := send(o.web[person], at(ids[placeholder])), send(o.web[person], at("nothing"))
				check.Equal(t, pattern+" for "+person, hers.Status, none.Status)
				check.Equal(t, "its answer", strings.ReplaceAll(hers.Body, ids[placeholder], "nothing"), none.Body)
			}
			if strings.HasPrefix(pattern, http.MethodGet) {
				send(her, at(ids[placeholder])).Contains(t, http.StatusOK, ids[placeholder])
			}
		}
	}
	check.Equal(t, "there are such routes", tried > 0, true)
	check.Equal(t, "her data", state(), before)
	check.Contains(t, before, "dingotag", "quokkafolder", "numbatsummary")
}

// commandsBelow lists the commands that start with words, as the help shows them.
func (o *office) commandsBelow(words string) (commands []string) {
	help := o.Sh("nexusd " + words + " --help")
	_, listed, isGroup := strings.Cut(help, "Available Commands:\n")
	if !isGroup {
		return []string{words}
	}
	listed, _, _ = strings.Cut(listed, "\n\n")
	for line := range strings.Lines(listed) {
		commands = append(commands, o.commandsBelow(words+" "+strings.Fields(line)[0])...)
	}
	return commands
}

// start runs a command without its arguments, and returns its first message.
func (o *office) start(person, plugin, command string) (opened bool, answer string) {
	ctx, web := o.T.Context(), o.web[person]
	conn, resp, err := websocket.Dial(ctx, o.URL+"/v1/plugins/"+plugin+"/command", //nolint:bodyclose // Dial does
		&websocket.DialOptions{HTTPClient: web.HTTP})
	if err != nil {
		check.Equal(o.T, "the refusal", resp.StatusCode, http.StatusUnauthorized)
		return false, ""
	}
	defer conn.CloseNow()
	input := &pb.CommandInput{Input: &pb.CommandInput_Start{
		Start: &pb.CommandStart{Command: command, ArgumentsJson: []byte("{}")},
	}}
	must.Do(conn.Write(ctx, websocket.MessageBinary, must.Get(proto.Marshal(input))))
	_, encoded, err := conn.Read(ctx)
	must.Do(err)
	var output pb.CommandOutput
	must.Do(proto.Unmarshal(encoded, &output))
	return !strings.Contains(output.GetExit().GetMessage(), string(fault.Forbidden)), output.String()
}

func TestEachRoleOnEachCommandOfAPlugin(t *testing.T) {
	t.Parallel()
	o, tried := newOffice(t), 0
	for _, plugin := range o.plugins {
		for _, word := range plugin.Commands {
			for _, command := range o.commandsBelow(word) {
				tried++
				o.tryAll("command "+command, func(person string) (bool, string) {
					return o.start(person, plugin.Name, command)
				})
			}
		}
	}
	check.Equal(t, "there are commands", tried > len(o.plugins), true)
}

func TestEachRoleOnEachTool(t *testing.T) {
	t.Parallel()
	o := newOffice(t)
	own, delegated := map[string]testbed.Client{}, map[string]testbed.Client{}
	for _, person := range people {
		own[person], delegated[person] = o.WithToken(""), o.WithToken("")
	}
	// The auditor's tokens are from before she became one.
	o.Sh("nexusd user edit audrey --role admin")
	for _, person := range strings.Fields(signedIn) {
		var token admin.NewToken
		o.web[person].Manage(http.MethodPost, "/v1/tokens", admin.TokenRequest{Name: "own"}, &token)
		own[person] = o.WithToken(token.Secret)
		maker := o.web[firstAdmin]
		if person == firstAdmin {
			maker = o.web[secondAdmin]
		}
		maker.Manage(http.MethodPost, "/v1/tokens", admin.TokenRequest{Name: "made", User: token.UserID}, &token)
		delegated[person] = o.WithToken(token.Secret)
	}
	o.Sh("nexusd user edit audrey --role auditor")

	tools := must.Decode[[]admin.ToolInfo](o.Sh("nexusd tool list --json"))
	check.Equal(t, "there are tools", len(tools) > 0, true)
	for _, tool := range tools {
		arguments := `{"action":"search","query":"platypustext"}`
		overMCP := func(tokens map[string]testbed.Client) func(string) (bool, string) {
			return func(person string) (bool, string) {
				resp := tokens[person].Call(tool.Name, arguments)
				opened := resp.Status == http.StatusOK && !strings.Contains(resp.Body, "no tool named")
				if !opened {
					list := tokens[person].PostMCP(testbed.RPC("1", "tools/list", "{}"))
					check.Lacks(t, list.Body, `"name":"`+tool.Name+`"`)
				}
				return opened, strings.ReplaceAll(resp.Body, "platypustext", "") // it may repeat the query
			}
		}
		o.tryAll("tool "+tool.Name, overMCP(own))
		o.tryAll("tool "+tool.Name, func(person string) (bool, string) {
			resp := o.web[person].API(http.MethodPost, "/v1/tools/"+tool.Name+"/call", arguments)
			return !refused(resp), strings.ReplaceAll(resp.Body, "platypustext", "")
		})
		if tool.Name == "private_note_manage" {
			o.tryAs("a delegated call of "+tool.Name, nobody, overMCP(delegated))
		} else {
			o.tryAll("tool "+tool.Name, overMCP(delegated))
		}
	}
}
