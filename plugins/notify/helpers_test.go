package notify

import (
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

// secretPath stands for the part of a URL that opens a receiver.
const secretPath = "/hunter2"

func quickTiming() timing {
	t := defaultTiming()
	t.firstPause, t.maxPause, t.timeout = time.Millisecond, 5*time.Millisecond, time.Hour
	t.paces = map[string]pace{Webhook: {3, time.Millisecond}, Ntfy: {3, time.Millisecond}}
	return t
}

type setup struct {
	*sdktest.Host
	t *testing.T
}

func newSetup(t *testing.T, timing timing) setup { return setup{sdktest.New(t, newPlugin(timing)), t} }

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("still waiting for: %s", what)
		}
	}
}

func decode[T any](t *testing.T, text string) (value T) {
	t.Helper()
	equal(t, "decoding "+text, json.Unmarshal([]byte(text), &value), nil)
	return value
}

func (s setup) do(method, path string, body any) string {
	s.t.Helper()
	encoded, err := json.Marshal(body)
	equal(s.t, "encoding", err, nil)
	r, err := http.NewRequestWithContext(s.t.Context(), method, s.URL+ReceiversPath+path,
		strings.NewReader(string(encoded)))
	equal(s.t, "request", err, nil)
	r.Header.Set("Authorization", "Bearer "+s.Token())
	resp, err := http.DefaultClient.Do(r)
	equal(s.t, "answer", err, nil)
	defer resp.Body.Close()
	answer, err := io.ReadAll(resp.Body)
	equal(s.t, "body", err, nil)
	sdktest.Lacks(s.t, string(answer), secretPath[1:])
	return string(answer)
}

func (s setup) add(in NewReceiver) AddedReceiver {
	s.t.Helper()
	answer := s.do(http.MethodPost, "", in)
	sdktest.Contains(s.t, answer, idPrefix)
	return decode[AddedReceiver](s.t, answer)
}

// addWebhook adds a receiver that answers with status.
func (s setup) addWebhook(name string, status int, events ...string) *server {
	s.t.Helper()
	hook := newServer(s.t, status)
	hook.secret = s.add(NewReceiver{Name: name, Webhook: hook.URL + secretPath, Events: events}).Secret
	return hook
}

func (s setup) receiver(name string) Receiver {
	s.t.Helper()
	all := decode[ReceiverList](s.t, s.do(http.MethodGet, "", nil)).Receivers
	return all[slices.IndexFunc(all, func(r Receiver) bool { return r.Name == name })]
}

func (s setup) awaitIdle() {
	s.t.Helper()
	eventually(s.t, "an empty queue", func() bool { return s.receiver("hook").Waiting == 0 })
}

func (s setup) publish(eventType, text string) {
	s.Publish(sdk.Event{Type: eventType, EventContent: sdk.EventContent{Text: text, Path: "/console/nodes"}})
}

// hangs is a status with which a server never answers.
const hangs = 0

// server is a receiver. It refuses a body that has the word "poison".
type server struct {
	*httptest.Server
	t      *testing.T
	secret string
	status atomic.Int32

	mu       sync.Mutex
	requests []request
}

type request struct {
	*http.Request
	body   string
	status int
}

func (r request) id() string { return r.Header.Get("Webhook-Id") }

func newServer(t *testing.T, status int) *server {
	s := &server{t: t}
	s.status.Store(int32(status))
	s.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		if err != nil {
			return
		}
		status := int(s.status.Load())
		if strings.Contains(string(body), "poison") {
			status = http.StatusBadRequest
		}
		s.mu.Lock()
		s.requests = append(s.requests, request{r, string(body), status})
		s.mu.Unlock()
		if status == hangs {
			select {
			case <-r.Context().Done():
			case <-t.Context().Done():
			}
			panic(http.ErrAbortHandler)
		}
		w.Header().Set("Location", "/elsewhere")
		http.Error(w, "There is nothing at "+r.URL.Path, status)
	}))
	t.Cleanup(s.Close)
	return s
}

func (s *server) all() []request {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.requests)
}

func (s *server) taken() []request {
	return slices.DeleteFunc(s.all(), func(r request) bool { return r.status != http.StatusOK })
}

func (s *server) await(count int) []request {
	s.t.Helper()
	eventually(s.t, "requests", func() bool { return len(s.all()) >= count })
	return s.all()
}

type payload struct {
	Type string
	Data struct {
		Text, URL string
		Count     int
		Events    []struct{ Text string }
	}
}
