package broker

import (
	"context"
	"crypto/tls"
	"errors"
	stdlog "log"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/broker/internal/transport/edge"
	"github.com/nexusd/nexusd/internal/fault"
)

const leftoverTimeout = 2 * time.Second

// http2Window is the most that net/http allows. Its default would hold an upload to 20 MB/s at a round trip of 50 ms.
const http2Window = 4<<20 - 1

// servers are the broker's HTTP servers.
type servers struct {
	base context.Context
	log  zerolog.Logger
	fail func(error)

	all       []*http.Server
	listeners []net.Listener
	// shedding has each response end its connection, and refusing is set once the listeners are closed.
	shedding, refusing atomic.Bool
	serving            sync.WaitGroup
	handlers           sync.RWMutex // read-locked by each handler, so that close can wait for them

	mu      sync.Mutex
	failure error
}

func (s *servers) start(listener net.Listener, routes http.Handler, tlsConfig *tls.Config) {
	// There is no read or write timeout, because calls and downloads have no deadline.
	server := &http.Server{
		Handler:           s.track(routes),
		TLSConfig:         tlsConfig.Clone(),
		BaseContext:       func(net.Listener) context.Context { return s.base },
		ConnContext:       edge.ConnContext,
		ReadHeaderTimeout: 10 * time.Second,
		IdleTimeout:       2 * time.Minute,
		MaxHeaderBytes:    64 << 10,
		HTTP2: &http.HTTP2Config{
			MaxConcurrentStreams: 1_000, MaxReceiveBufferPerConnection: http2Window,
			MaxReceiveBufferPerStream: http2Window,
		},
		ErrorLog: stdlog.New(serverLog{s.log}, "", 0),
	}
	s.all, s.listeners = append(s.all, server), append(s.listeners, listener)
	s.serving.Go(func() {
		var err error
		if tlsConfig != nil {
			err = server.ServeTLS(edge.RecordListener{Listener: listener}, "", "")
		} else {
			err = server.Serve(listener)
		}
		if !errors.Is(err, http.ErrServerClosed) && !s.refusing.Load() {
			s.mu.Lock()
			s.failure = errors.Join(s.failure, err)
			s.mu.Unlock()
			s.fail(err)
		}
	})
}

func (s *servers) track(routes http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !s.handlers.TryRLock() {
			web.Error(w, r, errStopping)
			return
		}
		defer s.handlers.RUnlock()
		defer answerPanic(w, r)
		if s.shedding.Load() { // over HTTP/2, net/http sends GOAWAY for it
			w.Header().Set("Connection", "close")
		}
		routes.ServeHTTP(w, r)
		// net/http now reads what is left of the body, for as long as a stranger likes.
		if r.ContentLength != 0 && r.ProtoMajor == 1 {
			_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(leftoverTimeout)) // the connection is gone
		}
	})
}

// answerPanic, when deferred, answers a handler's panic with an INTERNAL error. If the handler
// may have begun its own answer, it aborts that, so that a part cannot pass for the whole.
func answerPanic(w http.ResponseWriter, r *http.Request) {
	value := recover()
	if value == nil {
		return
	}
	if value != http.ErrAbortHandler { //nolint:errorlint // a panic's value, compared as net/http does
		failure := fault.Panicked(r.Context(), value)
		if w.Header().Get("Content-Type") == "" {
			web.Error(w, r, failure)
			return
		}
	}
	panic(http.ErrAbortHandler)
}

// refuse closes the listeners, but unlike drain still serves a request that is on its way on an open connection.
func (s *servers) refuse() {
	s.refusing.Store(true)
	for _, listener := range s.listeners {
		_ = listener.Close() // it has failed already
	}
}

// drain stops accepting, and waits a while for the requests that are running.
func (s *servers) drain(ctx context.Context, timeout time.Duration) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	var draining sync.WaitGroup
	for _, server := range s.all {
		draining.Go(func() { _ = server.Shutdown(ctx) }) // close ends whatever is left
	}
	draining.Wait()
}

func (s *servers) close() error {
	for _, server := range s.all {
		_ = server.Close() // drain has closed the listeners
	}
	s.serving.Wait()
	s.handlers.Lock() // for good: a late handler must not reach the closed store
	return s.failure
}

// serverLog takes net/http's log. Failed handshakes are the internet's noise.
type serverLog struct{ log zerolog.Logger }

func (l serverLog) Write(line []byte) (int, error) {
	level := zerolog.WarnLevel
	text := strings.TrimSpace(string(line))
	if strings.Contains(text, "TLS handshake error") || strings.Contains(text, "reading preface") {
		level = zerolog.DebugLevel
	}
	l.log.WithLevel(level).Msg(text)
	return len(line), nil
}
