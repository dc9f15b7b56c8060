package live

import (
	"bytes"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/nexusd/nexusd/plugins/live/internal/chat"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

func TestMain(m *testing.M) {
	_ = flag.Set("rapid.seed", "1")
	_ = flag.Set("rapid.checks", "8") // the command line can still choose others
	os.Exit(m.Run())
}

// reporter is a test, or one run of a property.
type reporter interface {
	Helper()
	Fatalf(format string, args ...any)
}

func equal[T comparable](t reporter, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %.500s, want %.500s", what, fmt.Sprint(got), fmt.Sprint(want))
	}
}

func mentions(t reporter, text, part string, want bool) {
	t.Helper()
	equal(t, fmt.Sprintf("%q in %.500s", part, text), strings.Contains(text, part), want)
}

func eventually(t reporter, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("still waiting for: %s", what)
		}
	}
}

// client is the owner, or an agent.
type client struct {
	host      *sdktest.Host
	t         reporter
	name, key string
}

func newOwner(t *testing.T) client {
	t.Parallel()
	return ownerOf(t, sdktest.New(t, New()))
}

func ownerOf(t reporter, host *sdktest.Host) client {
	return client{host, t, "owner", sdktest.OwnerToken}
}

type reply struct {
	status int
	body   string
}

func (p client) do(method, path string, in any, headers ...string) reply {
	body, _ := json.Marshal(in)
	if in == nil {
		body = nil
	}
	request, _ := http.NewRequest(method, p.host.URL+path, bytes.NewReader(body))
	request.Header.Set("Authorization", "Bearer "+p.key)
	if len(headers) > 0 {
		request.Header.Set(headers[0], headers[1])
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return reply{body: err.Error()}
	}
	defer response.Body.Close()
	body, _ = io.ReadAll(response.Body)
	return reply{response.StatusCode, string(body)}
}

// start leaves a request open.
func (p client) start(path string) <-chan reply {
	done := make(chan reply, 1)
	go func() { done <- p.do("GET", path, nil) }()
	return done
}

func parsed[T any](t reporter, r reply) (out T) {
	t.Helper()
	if err := json.Unmarshal([]byte(r.body), &out); r.status != http.StatusOK || err != nil {
		t.Fatalf("the request failed: %d %.500s", r.status, r.body)
	}
	return out
}

func (p client) refused(method, path string, in any, status int, why string) {
	p.t.Helper()
	r := p.do(method, path, in)
	equal(p.t, method+" "+path+": "+r.body, r.status, status)
	mentions(p.t, r.body, why, true)
}

type object = map[string]any

func (p client) agent(name string) client {
	p.t.Helper()
	return client{p.host, p.t, name, parsed[Invitation](p.t, p.do("POST", AgentsPath, object{"name": name})).Key}
}

func (p client) group(name string, agents ...string) Thread {
	p.t.Helper()
	return parsed[Thread](p.t, p.do("POST", ThreadsPath, NewGroup{name, agents}))
}

func (p client) configure(settings object) {
	p.t.Helper()
	_, err := p.host.Configure("live", settings)
	equal(p.t, "the settings' error", err, nil)
}

func (p client) restart(plugin *sdk.Plugin) {
	p.t.Helper()
	equal(p.t, "the restart's error", p.host.Install(plugin), nil)
}

func (p client) call(tool string, arguments any) (string, error) {
	result, err := p.host.Call(sdktest.Caller{Credential: p.key}, tool, arguments)
	return result.Text(), err
}

func (p client) try(d Draft) (receipt Receipt, err error) {
	var text string
	if p.name != "owner" {
		text, err = p.call("send_message", d)
	} else if r := p.do("POST", MessagesPath, d); r.status == http.StatusOK {
		text = r.body
	} else {
		var failure struct {
			Error struct{ Code, Message string }
		}
		_ = json.Unmarshal([]byte(r.body), &failure)
		err = sdk.Errorf(failure.Error.Code, "%s", failure.Error.Message)
	}
	if err == nil {
		err = json.Unmarshal([]byte(text), &receipt)
	}
	return receipt, err
}

func (p client) send(d Draft) Receipt {
	p.t.Helper()
	receipt, err := p.try(d)
	equal(p.t, "the error of sending", err, nil)
	return receipt
}

func (p client) tell(to, text string) Receipt {
	p.t.Helper()
	return p.send(Draft{To: to, Text: text})
}

func (p client) cannotSend(d Draft, code string) string {
	p.t.Helper()
	_, err := p.try(d)
	equal(p.t, fmt.Sprintf("sending %.100q (%v)", d.Text, err), sdk.Code(err), code)
	return sdk.Message(err)
}

const eventsPath = "/api/agents/events?"

// poll takes "" for no cursor.
func (p client) poll(cursor any) chat.Batch {
	p.t.Helper()
	return parsed[chat.Batch](p.t, p.do("GET", fmt.Sprint(eventsPath, "wait=0&cursor=", cursor), nil))
}

func (p client) register(cursor any) chat.Registration {
	p.t.Helper()
	return parsed[chat.Registration](p.t, p.do("POST", fmt.Sprint("/api/agents/presence?cursor=", cursor), nil))
}

func texts(batch chat.Batch) string {
	var all []string
	for _, event := range batch.Events {
		all = append(all, event.Text)
	}
	return strings.Join(all, " ")
}

func (p client) agents() []Agent {
	return parsed[map[string][]Agent](p.t, p.do("GET", AgentsPath, nil))["agents"]
}

func (p client) awaitOnline() {
	p.t.Helper()
	eventually(p.t, p.name+" online", func() bool {
		return parsed[Agent](p.t, p.do("GET", "/api/agents/me", nil)).Presence == chat.Online
	})
}

func (p client) threads() []Thread {
	return parsed[map[string][]Thread](p.t, p.do("GET", ThreadsPath, nil))["threads"]
}

func threadPath(thread string) string { return ThreadsPath + "/" + url.PathEscape(thread) }

func (p client) thread(name string) Thread {
	p.t.Helper()
	return parsed[Thread](p.t, p.do("GET", threadPath(name), nil))
}

func (p client) markRead(thread string, through uint64) Thread {
	p.t.Helper()
	return parsed[Thread](p.t, p.do("POST", threadPath(thread)+"/read", object{"through": through}))
}

func (p client) page(thread, query string) Page {
	p.t.Helper()
	return parsed[Page](p.t, p.do("GET", threadPath(thread)+"/messages?"+query, nil))
}

func (p client) history(thread, query string) string {
	p.t.Helper()
	page := p.page(thread, query)
	var all []string
	for _, m := range page.Messages {
		all = append(all, m.Text)
	}
	if page.More {
		all = append(all, "(more)")
	}
	return strings.Join(all, " ")
}

func (p client) store(name string, change object) VaultEntry {
	p.t.Helper()
	return parsed[VaultEntry](p.t, p.do("PUT", VaultPath+"/"+url.PathEscape(name), change))
}

const pullPath = "/api/agents/vault/pull/"

// pull returns a value, or else the status.
func (p client) pull(name string) string {
	r := p.do("GET", pullPath+url.PathEscape(name), nil)
	if r.status != http.StatusOK {
		return fmt.Sprint(r.status)
	}
	return parsed[map[string]string](p.t, r)["value"]
}
