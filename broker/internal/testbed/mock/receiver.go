package mock

import (
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// Receiver takes the notices of the notify plugin.
type Receiver struct {
	URL string
	// Down makes it answer 503.
	Down atomic.Bool

	t       *testing.T
	mu      sync.Mutex
	notices []Notice
}

// Notice is one request to a Receiver.
type Notice struct {
	Header http.Header
	Body   string
	Taken  bool
}

// NewReceiver returns one that stops with the test.
func NewReceiver(t *testing.T) *Receiver {
	return ServeReceiver(t, must.Get(net.Listen("tcp", "127.0.0.1:0")))
}

// ServeReceiver is NewReceiver on a given listener.
func ServeReceiver(t *testing.T, listener net.Listener) *Receiver {
	r := &Receiver{t: t}
	server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: http.HandlerFunc(r.take)}}
	server.Start()
	t.Cleanup(server.Close)
	r.URL = server.URL
	return r
}

func (r *Receiver) take(w http.ResponseWriter, request *http.Request) {
	body, err := io.ReadAll(request.Body)
	taken := err == nil && !r.Down.Load()
	if !taken {
		w.WriteHeader(http.StatusServiceUnavailable)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.notices = append(r.notices, Notice{request.Header, string(body), taken})
}

// Notices returns the requests whose bodies have text.
func (r *Receiver) Notices(text string) []Notice {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(r.notices), func(n Notice) bool { return !strings.Contains(n.Body, text) })
}

// Await returns the first notice with text that it has taken.
func (r *Receiver) Await(text string) (notice Notice) {
	r.t.Helper()
	check.Eventually(r.t, "a notice with "+text, func() bool {
		return slices.ContainsFunc(r.Notices(text), func(n Notice) bool {
			notice = n
			return n.Taken
		})
	})
	return notice
}
