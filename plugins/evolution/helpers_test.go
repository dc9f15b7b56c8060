package evolution

import (
	"bytes"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/nexusd/nexusd/plugins/evolution/internal/lifecycle"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

const (
	nodeQuery      = "/internal/recall/lifecycle/query"
	nodeTransition = "/internal/recall/lifecycle/transition"
	// timeout only turns a hang into a failure.
	timeout = time.Minute
)

func TestMain(m *testing.M) {
	_ = flag.Set("rapid.seed", "1") // the command line can still choose another
	os.Exit(m.Run())
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

var contains = sdktest.Contains

func receive[T any](t testing.TB, what string, from <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-from:
	case <-time.After(timeout):
		t.Fatalf("still waiting for %s", what)
	}
	return value
}

// send fails where it would block, since a handler that waits keeps its server from closing.
func send[T any](t testing.TB, to chan<- T, value T) {
	select {
	case to <- value:
	default:
		t.Errorf("over %d calls arrived, the last with %.200v", cap(to), value)
	}
}

type client struct {
	*sdktest.Host
	t     *testing.T
	token string
}

func newClient(t *testing.T) client { return client{sdktest.New(t, New()), t, sdktest.OwnerToken} }

func (c client) node(name string) client { return client{c.Host, c.t, sdktest.NodeToken(name)} }

type answer struct {
	status int
	body   string
}

func (c client) do(method, path string, in any) answer {
	body, _ := json.Marshal(in)
	request, _ := http.NewRequestWithContext(c.t.Context(), method, c.URL+path, bytes.NewReader(body))
	request.Header.Set("Authorization", "Bearer "+c.token)
	response, err := (&http.Client{Timeout: timeout}).Do(request)
	if err != nil {
		return answer{0, err.Error()}
	}
	defer response.Body.Close()
	body, _ = io.ReadAll(response.Body)
	return answer{response.StatusCode, string(body)}
}

// flat is the status, and the code where a node looks for it.
func (a answer) flat() string {
	var failure struct{ Code, Error string }
	_ = json.Unmarshal([]byte(a.body), &failure)
	return strings.TrimSpace(fmt.Sprint(a.status, " ", failure.Code))
}

func ask[Out any](c client, method, path string, in any) (out Out) {
	c.t.Helper()
	a := c.do(method, path, in)
	if err := json.Unmarshal([]byte(a.body), &out); a.status != http.StatusOK || err != nil {
		c.t.Fatalf("%s: %d %.500s", path, a.status, a.body)
	}
	return out
}

func idOf(n int) string { return fmt.Sprintf("evo_%016x", n) }

func change(n int, revision int64, statement string) lifecycle.Change {
	return lifecycle.Change{
		OperationID: fmt.Sprintf("op_%08d", revision), ExpectedRevision: revision, PolicyVersion: "v1",
		NextState: "active",
		Record: Record{
			ID:       idOf(n),
			Identity: lifecycle.Identity{Type: "runbook", Statement: statement, Scope: "project", Project: "shop"},
		},
	}
}

func (c client) apply(change lifecycle.Change) lifecycle.Changed {
	c.t.Helper()
	return ask[lifecycle.Changed](c, "POST", nodeTransition, change)
}
