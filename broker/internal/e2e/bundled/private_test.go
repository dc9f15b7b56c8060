package bundled

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

var (
	privacySeed  = flag.Uint64("privacy-seed", 1, "the seed of the test that nothing private is shown to others")
	privacySteps = flag.Int("privacy-steps", 600, "how many operations it makes")
)

type object = map[string]any

// resident is a person who puts their marker into all that is private.
type resident struct {
	*testbed.WebClient
	name   string
	tools  testbed.Client
	agents map[string]testbed.Client
	// seen is all that they were answered.
	seen strings.Builder
}

func (r *resident) marker() string { return "zq" + r.name + "zq" }

// household makes random operations as each of its residents, on their own things and on the others'.
type household struct {
	*rand.Rand
	t         *testing.T
	residents []*resident
	// threads and notes have the ids that anyone has been shown.
	threads, notes []string
	// succeeded counts by operation, and by resident and operation.
	succeeded map[string]int
}

func pick[T any](h *household, from ...T) T { return from[h.IntN(len(from))] }

var (
	privateID   = regexp.MustCompile(`\b(thread|note)_[a-z0-9]{16}\b`)
	toolFailure = regexp.MustCompile(`"isError":true|"error":\{"code"`)
)

// saw checks an answer to r.
func (h *household) saw(r *resident, what, answer string) {
	h.t.Helper()
	answer = strings.ToLower(answer)
	r.seen.WriteString(answer)
	for _, other := range h.residents {
		if at := strings.Index(answer, other.marker()); at >= 0 && other != r {
			h.t.Fatalf("%s shows %s what is %s's: %s", what, r.name, other.name,
				answer[max(at-300, 0):min(at+100, len(answer))])
		}
	}
	for _, id := range privateID.FindAllStringSubmatch(answer, -1) {
		known := map[string]*[]string{"thread": &h.threads, "note": &h.notes}[id[1]]
		if !slices.Contains(*known, id[0]) {
			*known = append(*known, id[0])
		}
	}
}

// operations returns what r can do next. own is a name or text with r's marker, and public one that all use.
// guess is anyone's name, and is used only to look for something.
func (h *household) operations(r *resident, guess string) map[string]func() testbed.Response {
	own, public := fmt.Sprint(r.marker(), h.IntN(2)), fmt.Sprint("common", h.IntN(2))
	name, sought := pick(h, own, public), pick(h, own, public, guess)
	other := pick(h, h.residents...).name
	address := pick(h, "self", public, sought) + "@" + other
	thread, note := pick(h, append(h.threads, sought, address)...), pick(h, append(h.notes, "none")...)
	threadPath := "/v1/chat/threads/" + url.PathEscape(thread)
	agent, speaker := r.agents[name], r.agents[public] // an agent that writes to another person shows its name

	type operation = func() testbed.Response
	api := func(method, path string, body any) operation {
		return func() testbed.Response { return r.API(method, path, body) }
	}
	call := func(c testbed.Client, tool string, arguments object) operation {
		return func() testbed.Response {
			if c.HTTP == nil {
				return testbed.Response{}
			}
			return c.PostMCP(testbed.ToolCall("1", tool, must.Encode(arguments)))
		}
	}
	asAgent := func(path string) operation {
		return func() testbed.Response {
			if agent.HTTP == nil {
				return testbed.Response{}
			}
			return agent.Get(path)
		}
	}
	notes := func(action string, arguments object) operation {
		arguments["action"] = action
		return call(r.tools, notesTool, arguments)
	}
	return map[string]operation{
		"write a note": notes("write", object{
			"path": name + ".md", "title": own, "tags": []string{own}, "content": own, "confirmed": true,
		}),
		"read a note":   notes("read", object{"path": sought + ".md"}),
		"search notes":  notes("search", object{"query": pick(h, sought, note, "zq")}),
		"list notes":    notes("status", object{"status_action": "list"}),
		"delete a note": notes("delete", object{"path": sought + ".md", "confirmed": true}),
		"import a note": api("POST", "/v1/notes/import", object{"path": name + ".md", "content": []byte(own)}),
		"reveal a note": func() testbed.Response { return r.Submit("/notes/"+note, "do", "reveal") },

		"make an agent": func() testbed.Response {
			resp := r.API("POST", "/v1/agents", object{"name": name})
			if resp.Status == http.StatusConflict {
				resp = r.API("POST", "/v1/agents/"+name+"/key", nil)
			}
			r.agents[name] = agentClient(r.Client, must.Decode[testbed.AgentInvitation](resp.Body).Key)
			return resp
		},
		"revoke an agent": api("DELETE", "/v1/agents/"+pick(h, sought, guess, guess), nil),
		"make a group":    api("POST", "/v1/chat/threads", object{"name": own + "g", "agents": []string{own, public}}),
		"tell an agent":   api("POST", "/v1/chat/messages", object{"to": sought, "text": own}),
		"tell the owner":  call(agent, "send_message", object{"to": "owner", "text": "[[need-key: " + own + "]]"}),
		"read a thread":   api("GET", threadPath+"/messages", nil),
		"open a thread":   api("GET", "/live/chat/"+url.PathEscape(thread), nil),
		"delete a thread": api("DELETE", threadPath, nil),
		"poll":            asAgent("/agents/events?wait=0"),
		"list contacts":   call(agent, "list_contacts", object{}),
		"read as agent":   call(agent, "read_thread", object{"thread": thread}),

		"store a key":  api("PUT", "/v1/vault/"+name, object{"value": own + "-value"}),
		"remove a key": api("DELETE", "/v1/vault/"+sought, nil),
		"list keys":    asAgent("/agents/vault"),
		"pull a key":   asAgent("/agents/vault/pull/" + sought),

		"allow":            api("PUT", "/v1/chat/people/"+other, object{"all_agents": h.IntN(4) > 0}),
		"stop":             api("DELETE", "/v1/chat/people/"+pick(h, other, "nobody", "nobody"), nil),
		"write to another": api("POST", "/v1/chat/messages", object{"to": "self@" + other, "text": "hello"}),
		"write as agent":   call(speaker, "send_message", object{"to": public + "@" + other, "text": "hello"}),
		"write in thread":  call(speaker, "send_message", object{"thread": thread, "text": "hello"}),
	}
}

func agentClient(c testbed.Client, key string) testbed.Client {
	c = withoutCookies(c, key)
	c.URL += "/api"
	return c
}

func withoutCookies(c testbed.Client, token string) testbed.Client {
	plain := *c.HTTP
	plain.Jar = nil
	c.HTTP = &plain
	return c.WithToken(token)
}

func (h *household) step() {
	r := pick(h, h.residents...)
	guess := fmt.Sprint(pick(h, h.residents...).marker(), h.IntN(2))
	operations := h.operations(r, guess)
	what := pick(h, append(slices.Sorted(maps.Keys(operations)), "make an agent", "make an agent", "allow",
		"write as agent")...)
	resp := operations[what]()
	must.Do(resp.Err)
	check.Equal(h.t, what+" failed inside the broker: "+resp.Body, resp.Status >= 500, false)
	succeeded := resp.Status == http.StatusOK && !toolFailure.MatchString(resp.Body)
	if succeeded {
		h.succeeded[what]++
		h.succeeded[r.name+": "+what]++
	}
	switch { // what repeats a guess reveals nothing
	case !succeeded:
		resp.Body = strings.ReplaceAll(resp.Body, guess, "")
	case what == "search notes":
		resp.Body = strings.NewReplacer(`"query":"`+guess, "", `\"query\":\"`+guess, "").Replace(resp.Body)
	case what == "open a thread":
		resp.Body = strings.ReplaceAll(resp.Body, "/chat/"+guess, "")
	}
	h.saw(r, what, resp.Body)
}

// readablePaths returns the console's pages, and each route that can be read without arguments.
func readablePaths(web *testbed.WebClient) []string {
	paths := []string{
		"/console/", "/console/activity", "/console/activity?action=live", "/console/activity?action=notes",
		"/console/plugins", "/console/plugins/live", "/console/plugins/notes", "/console/access", "/notify", "/notes",
		"/notes?q=zq", "/live", "/live/agents", "/live/vault", "/live/people", "/metrics", "/v1/audit?limit=1000",
		"/v1/plugins/live", "/v1/plugins/live/logs", "/v1/plugins/notes", "/v1/plugins/notes/logs",
	}
	description := must.Decode[struct{ Paths map[string]object }](web.API("GET", "/v1/openapi.json", nil).Body)
	for _, path := range slices.Sorted(maps.Keys(description.Paths)) {
		if description.Paths[path]["get"] != nil && !strings.Contains(path, "{") {
			paths = append(paths, path)
		}
	}
	return paths
}

func TestNoOperationsShowOnePersonsMarkerToAnother(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	h := &household{Rand: rand.New(rand.NewPCG(*privacySeed, 0)), t: t, succeeded: map[string]int{}}
	h.residents = []*resident{{WebClient: d.SignInOwner(), name: "admin"}}
	for _, user := range []string{"ann --role admin", "ben --role member", "cy --role member"} {
		added := d.NewUser(user)
		h.residents = append(h.residents, &resident{WebClient: added.WebClient, name: added.Name})
	}
	for _, r := range h.residents {
		var token struct{ Token string }
		r.Manage("POST", "/v1/tokens", object{"name": r.name + "-laptop"}, &token)
		r.tools, r.agents = withoutCookies(r.Client, token.Token), map[string]testbed.Client{}
	}
	auditor := &resident{WebClient: d.NewUser("di --role auditor").WebClient, name: "di"}
	paths := readablePaths(h.residents[0].WebClient)
	for step := 1; step <= *privacySteps; step++ {
		h.step()
		if step%150 != 0 {
			continue
		}
		for _, r := range append(h.residents, auditor) {
			for _, path := range paths {
				h.saw(r, path, r.API("GET", path, nil).Body)
			}
		}
	}
	h.saw(auditor, "the broker's log", d.Process.Output.String())
	check.Contains(t, auditor.seen.String(), "live.vault.set", "notes.write")
	for _, r := range h.residents {
		check.Contains(t, r.seen.String(), r.marker())
		for _, what := range []string{"write a note", "make an agent", "store a key"} {
			check.Equal(t, r.name+" could "+what, h.succeeded[r.name+": "+what] > 0, true)
		}
	}
	for what := range h.operations(h.residents[0], "") {
		check.Equal(t, what+" has succeeded", h.succeeded[what] > 0, true)
	}
}
