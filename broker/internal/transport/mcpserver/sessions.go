package mcpserver

import (
	"cmp"
	"crypto/hmac"
	"crypto/rand"
	"encoding/base64"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/platform/keyring"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/fair"
	"github.com/nexusd/nexusd/internal/mcp"
)

const (
	// maxCapability bounds what a session id carries of one of its client's capabilities.
	maxCapability = 256
	// maxKnown is the fair limit on the sessions that are kept in memory.
	maxKnown = 2048
)

var errUnknownSession = &refusal{
	http.StatusNotFound,
	mcp.Errorf(mcp.CodeInvalidRequest, "The session is unknown or has ended. Send initialize again."),
}

// session is what a legacy client said when it began. Its id is that, signed, so it
// costs no memory and survives a restart. The zero session is that of a client without one.
type session struct {
	id, version string
	// tag tells it from other sessions and says when it began, and cannot be used in its place.
	tag          string
	caller       *authn.Principal
	capabilities mcp.Raw
	// listed is the Digest of the tools that the client last heard of, or zero if that is not known.
	listed atomic.Uint64
	// used is the value of sessions.clock at its last request.
	used atomic.Uint64
}

var noSession = &session{}

// beganAt returns the time in a tag, in Unix nanoseconds, or 0 if it has none.
func beganAt(tag string) int64 {
	_, digits, _ := strings.Cut(tag, "-")
	at, _ := strconv.ParseInt(digits, 36, 64)
	return at
}

type sessions struct {
	key     []byte
	deleted *deletedSessions

	mu sync.RWMutex
	// known has each credential's open sessions by id, and spares a request the signature check.
	known map[string]map[string]*session
	usage fair.Usage
	clock uint64 // rises whenever known gets a session
}

func openSessions(db store.Store) (*sessions, error) {
	deleted, err := openDeletedSessions(db)
	return &sessions{
		key: db.Keyring().Key("mcp sessions"), deleted: deleted, known: map[string]map[string]*session{},
	}, err
}

func (s *sessions) sign(caller *authn.Principal, body string) string {
	return base64.RawURLEncoding.EncodeToString(keyring.Sign(s.key, caller.ID+" "+body)[:18]) + "." + body
}

func (s *sessions) begin(caller *authn.Principal, version string, capabilities mcp.Object) *session {
	capabilities = slices.DeleteFunc(relayable(capabilities), func(m mcp.Member) bool {
		return len(m.Value) > maxCapability ||
			!slices.Contains([]string{"elicitation", "sampling", "roots", "extensions"}, m.Name)
	})
	var distinct mcp.Object
	for _, capability := range capabilities {
		distinct.Set(capability.Name, capability.Value)
	}
	began := max(time.Now().UnixNano(), s.deleted.earliestStart(caller.ID))
	tag := rand.Text() + "-" + strconv.FormatInt(began, 36)
	begun := s.verify(caller, s.sign(caller, version+"."+tag+"."+base64.RawURLEncoding.EncodeToString(distinct.JSON())))
	s.remember(begun)
	return begun
}

// find returns nil unless the session is the caller's and has not ended.
func (s *sessions) find(caller *authn.Principal, id string) *session {
	s.mu.RLock()
	known, now := s.known[caller.ID][id], s.clock
	s.mu.RUnlock()
	if known != nil && known.caller == caller {
		known.used.Store(now)
		return known
	}
	found := s.verify(caller, id)
	if found == nil || !s.remember(found) {
		return nil
	}
	return found
}

// verify returns nil unless this broker gave the id to the caller.
func (s *sessions) verify(caller *authn.Principal, id string) *session {
	_, body, _ := strings.Cut(id, ".")
	parts := strings.Split(body, ".")
	if len(parts) != 3 || !hmac.Equal([]byte(id), []byte(s.sign(caller, body))) {
		return nil
	}
	found := &session{id: id, version: parts[0], tag: parts[1], caller: caller}
	// it is our own encoding
	if capabilities, _ := base64.RawURLEncoding.DecodeString(parts[2]); len(capabilities) > len("{}") {
		found.capabilities = capabilities
	}
	return found
}

// remember reports whether the session is open. It asks under the lock, so that it cannot undo a forget.
func (s *sessions) remember(found *session) bool {
	credential := found.caller.ID
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.deleted.has(credential, found.tag) {
		return false
	}
	s.forget(credential, found.id)
	if s.known[credential] == nil {
		s.known[credential] = map[string]*session{}
	}
	s.clock++
	found.used.Store(s.clock)
	s.known[credential][found.id] = found
	s.usage.Add(credential, 1)
	for holder, excess := range s.usage.Excess(maxKnown) {
		all := s.lastUsedFirst(holder)
		for _, idle := range all[len(all)-int(trimCount(int64(len(all)), excess)):] {
			s.forget(holder, idle.id)
		}
	}
	return true
}

// forget needs mu.
func (s *sessions) forget(credential, id string) {
	if s.known[credential][id] == nil {
		return
	}
	delete(s.known[credential], id)
	s.usage.Release(credential, 1)
	if len(s.known[credential]) == 0 {
		delete(s.known, credential)
	}
}

// lastUsedFirst needs mu.
func (s *sessions) lastUsedFirst(credential string) []*session {
	return slices.SortedFunc(maps.Values(s.known[credential]), func(a, b *session) int {
		return cmp.Compare(b.used.Load(), a.used.Load())
	})
}

func (s *sessions) inUse(credential string) (tags []string) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	for _, open := range s.lastUsedFirst(credential) {
		tags = append(tags, open.tag)
	}
	return tags
}

// delete ends a session for good. If that cannot be stored, it is still ended until the broker restarts.
func (s *sessions) delete(ended *session) error {
	err := s.deleted.add(ended.caller.ID, ended.tag, s.inUse)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.forget(ended.caller.ID, ended.id)
	return err
}
