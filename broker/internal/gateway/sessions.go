package gateway

import (
	"context"
	"crypto/hmac"
	"crypto/rand"
	"encoding/base64"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/nexusd/nexusd/agentlink/fault"
	"github.com/nexusd/nexusd/agentlink/mcp"
	"github.com/nexusd/nexusd/broker/internal/access"
	"github.com/nexusd/nexusd/broker/internal/recent"
	"github.com/nexusd/nexusd/broker/internal/store"
)

var errUnknownSession = &refusal{http.StatusNotFound, mcp.Errorf(mcp.CodeInvalidRequest, "The session is unknown or has ended. Send initialize again.")}

var errWithdrawn = fault.New(fault.Cancelled, "The client cancelled the call.")

// sessions serves legacy clients. A session id is a signed value, so it costs no
// memory and survives a restart; all it does is tell whose call a cancel means.
type sessions struct {
	key   []byte
	ended *recent.Map[string, bool]
	// owners spares each request a signature check.
	owners *recent.Map[string, *access.Principal]

	mu      sync.Mutex
	running map[callKey][]*context.CancelCauseFunc
}

type callKey struct{ caller, session, requestID string }

func (x *exchange) keyFor(requestID mcp.Raw) callKey {
	return callKey{x.caller.ID, x.session, string(requestID)}
}

func newSessions(key []byte) *sessions {
	return &sessions{
		key: key, running: map[callKey][]*context.CancelCauseFunc{},
		ended: recent.NewMap[string, bool](4096), owners: recent.NewMap[string, *access.Principal](1024),
	}
}

func (s *sessions) sign(caller *access.Principal, body string) string {
	return base64.RawURLEncoding.EncodeToString(store.Sign(s.key, caller.ID+" "+body)[:18]) + "." + body
}

func (s *sessions) begin(caller *access.Principal, version string) string {
	return s.sign(caller, version+"."+rand.Text())
}

// version returns the revision that a session agreed on, if it is the caller's and has not ended.
func (s *sessions) version(caller *access.Principal, id string) (string, bool) {
	_, body, _ := strings.Cut(id, ".")
	version, _, _ := strings.Cut(body, ".")
	if owner, _ := s.owners.Get(id); owner != caller {
		if !hmac.Equal([]byte(id), []byte(s.sign(caller, body))) {
			return "", false
		}
		s.owners.Set(id, caller)
	}
	ended, _ := s.ended.Get(id)
	return version, !ended
}

func (s *sessions) end(id string) {
	s.ended.Set(id, true)
	s.mu.Lock()
	defer s.mu.Unlock()
	for key, calls := range s.running {
		if key.session == id {
			for _, cancel := range calls {
				(*cancel)(errWithdrawn)
			}
		}
	}
}

// track returns a context that a cancel of key ends, until done is called.
func (s *sessions) track(key callKey) (ctx context.Context, done func()) {
	ctx, cancel := context.WithCancelCause(context.Background())
	s.mu.Lock()
	defer s.mu.Unlock()
	s.running[key] = append(s.running[key], &cancel)
	return ctx, func() {
		cancel(nil)
		s.mu.Lock()
		defer s.mu.Unlock()
		s.running[key] = slices.DeleteFunc(s.running[key], func(other *context.CancelCauseFunc) bool { return other == &cancel })
		if len(s.running[key]) == 0 {
			delete(s.running, key)
		}
	}
}

// cancel does nothing if a client has several calls under one id, as some do:
// stopping the wrong one is worse than stopping none.
func (s *sessions) cancel(key callKey) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if calls := s.running[key]; len(calls) == 1 {
		(*calls[0])(errWithdrawn)
	}
}
