package vector_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nexusd/nexusd/plugins/vector"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
	"github.com/nexusd/nexusd/sdk/vectors"
)

const (
	apiKey   = "sk-the-key-of-the-tests"
	pageSize = 7
	// timeout only turns a hang into a failure.
	timeout = 2 * time.Minute
)

// source stands in for Recall or Workflow. Its tools pass a call on to the vector plugin.
type source struct {
	name string

	mu       sync.Mutex
	items    []vectors.Item
	sequence uint64
	polls    int
	stopped  bool
}

func (s *source) locked(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
}

func (s *source) write(items ...vectors.Item) {
	s.locked(func() {
		for _, item := range items {
			s.sequence++
			item.Sequence = s.sequence
			s.items = append(slices.DeleteFunc(s.items, func(old vectors.Item) bool { return old.ID == item.ID }), item)
		}
	})
}

func (s *source) put(id, text string) { s.write(vectors.Item{ID: id, Text: text}) }

func (s *source) changes(_ context.Context, after uint64) (page vectors.Changes, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.polls++
	if s.stopped {
		return page, sdk.Errorf(sdk.Unavailable, "The plugin is disabled.")
	}
	for _, item := range s.items {
		if !item.Deleted {
			page.Total++
		}
		if item.Sequence > after && len(page.Items) < pageSize {
			page.Items = append(page.Items, item)
		}
	}
	return page, nil
}

func (s *source) plugin() *sdk.Plugin {
	type input struct {
		Method string `json:"method"`
		Input  any    `json:"input"`
	}
	p := sdk.New(s.name)
	vectors.Offer(p, s.changes)
	sdk.AddTool(p, sdk.Tool{Name: s.name, Description: "Ask the vector plugin.", ReadOnly: true},
		func(ctx context.Context, in input) (string, error) {
			var answer json.RawMessage
			err := sdk.Invoke(ctx, vectors.Plugin, in.Method, in.Input, &answer)
			return string(answer), err
		})
	return p
}

// inspectable adds tools that list and delete what the plugin has stored.
func inspectable() *sdk.Plugin {
	type input struct {
		Key string `json:"key"`
	}
	p := vector.New()
	sdk.AddTool(p,
		sdk.Tool{Name: "keys", Description: "List keys."}, func(ctx context.Context, in input) (keys string, _ error) {
			for entry, err := range sdk.Scan(ctx, sdk.Range{Prefix: in.Key, KeysOnly: true}) {
				if err != nil {
					return "", err
				}
				keys += entry.Key + " "
			}
			return keys, nil
		})
	sdk.AddTool(p,
		sdk.Tool{Name: "damage", Description: "Delete a key."}, func(ctx context.Context, in input) (string, error) {
			_, err := sdk.Apply(ctx, sdk.Delete(in.Key))
			return "", err
		})
	return p
}

// logged keeps what the plugins log.
type logged struct {
	*testing.T
	mu   sync.Mutex
	text strings.Builder
}

func (l *logged) Output() io.Writer { return l }

func (l *logged) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *logged) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

type fixture struct {
	t                *testing.T
	log              *logged
	host             *sdktest.Host
	server           *server
	recall, workflow *source
}

func newFixture(t *testing.T) *fixture { return newFixtureWithQuota(t, 0) }

func newFixtureWithQuota(t *testing.T, quota int64) *fixture {
	t.Parallel()
	w := &fixture{
		t: t, log: &logged{T: t}, server: newServer(t), recall: &source{name: "recall"},
		workflow: &source{name: "workflow"},
	}
	w.host = sdktest.New(w.log, w.recall.plugin(), w.workflow.plugin())
	w.host.Quota = quota
	w.restart()
	return w
}

func (w *fixture) must(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatal(err)
	}
}

func (w *fixture) restart() { w.must(w.host.Install(inspectable())) }

type values = map[string]any

func (w *fixture) configure(changes values) {
	w.t.Helper()
	_, err := w.host.Configure(vectors.Plugin, changes)
	w.must(err)
}

func (w *fixture) turnOn(more values) {
	w.t.Helper()
	all := values{"endpoint": w.server.url, "model": "first", "api_key": apiKey}
	maps.Copy(all, more)
	w.configure(all)
}

func (w *fixture) invoke(caller sdktest.Caller, method string, input, output any) error {
	result, err := w.host.Call(caller, "recall", values{"method": method, "input": input})
	if err != nil {
		return err
	}
	return json.Unmarshal([]byte(result.Text()), output)
}

var reader = sdktest.Caller{Token: "reader", ReadOnly: true}

func (w *fixture) status() (status vectors.Status) {
	w.t.Helper()
	w.must(w.invoke(reader, vectors.StatusMethod, vectors.StatusRequest{Source: "recall"}, &status))
	return status
}

func (w *fixture) query(query vectors.Query) (answer vectors.Answer) {
	w.t.Helper()
	w.must(w.invoke(reader, vectors.SearchMethod, query, &answer))
	return answer
}

func (w *fixture) search(text string) vectors.Answer {
	w.t.Helper()
	return w.query(vectors.Query{Source: "recall", Text: text, Limit: 100})
}

func (w *fixture) best(text string) vectors.Hit {
	w.t.Helper()
	answer := w.search(text)
	if len(answer.Hits) == 0 {
		w.t.Fatalf("no hit for %q: %+v", text, answer)
	}
	return answer.Hits[0]
}

func (w *fixture) rebuild(caller sdktest.Caller, prefix string) (status vectors.Status, err error) {
	err = w.invoke(caller, vectors.RebuildMethod, vectors.RebuildRequest{Source: "recall", Prefix: prefix}, &status)
	return status, err
}

func (w *fixture) stored(prefix string) []string {
	w.t.Helper()
	result, err := w.host.Call(sdktest.Owner, "keys", values{"key": prefix})
	w.must(err)
	return strings.Fields(result.Text())
}

func (w *fixture) eventually(what string, holds func() bool) {
	w.t.Helper()
	for deadline := time.Now().Add(timeout); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			w.t.Fatalf("still waiting for %s; the status is %+v", what, w.status())
		}
	}
}

func (w *fixture) await(state vectors.State, reason string) (status vectors.Status) {
	w.t.Helper()
	w.eventually(fmt.Sprint(state, " ", reason), func() bool {
		status = w.status()
		return status.State == state && strings.Contains(status.Reason, reason)
	})
	return status
}

func (w *fixture) awaitReady() vectors.Status {
	w.t.Helper()
	return w.await(vectors.Ready, "")
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %.600s, want %.600s", what, fmt.Sprint(got), fmt.Sprint(want))
	}
}

// notes returns items note/0, note/1 and so on, whose texts are word0, word1 and so on.
func notes(count int) (items []vectors.Item) {
	for i := range count {
		items = append(items, vectors.Item{ID: fmt.Sprint("note/", i), Text: fmt.Sprint("word", i)})
	}
	return items
}

// chapter is long enough to be a section by itself.
func chapter(topic string) string {
	return "# " + topic + "\n" + strings.Repeat(topic+" ", 140/len(topic)+1) + "\n"
}

func book(chapters int) string {
	var text strings.Builder
	for i := range chapters {
		text.WriteString(chapter(fmt.Sprint("topic", i)))
	}
	return text.String()
}
