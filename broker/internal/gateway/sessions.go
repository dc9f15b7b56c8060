package gateway

import (
	"crypto/hmac"
	"crypto/rand"
	"encoding/base64"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/nexusd/nexusd/agentlink/mcp"
	"github.com/nexusd/nexusd/broker/internal/access"
	"github.com/nexusd/nexusd/broker/internal/recent"
	"github.com/nexusd/nexusd/broker/internal/store"
)

// maxCapability bounds what a session id carries of one of its client's capabilities.
const maxCapability = 256

var errUnknownSession = &refusal{http.StatusNotFound, mcp.Errorf(mcp.CodeInvalidRequest, "The session is unknown or has ended. Send initialize again.")}

// session is what a legacy client said when it began. Its id is that, signed, so it
// costs no memory and survives a restart. The zero session is that of a client without one.
type session struct {
	id, version string
	// tag tells it from other sessions, and cannot be used in its place.
	tag          string
	caller       *access.Principal
	capabilities mcp.Raw
	// listed is the Digest of the tools that the client last heard of, or zero if that is not known.
	listed atomic.Uint64
}

var noSession = &session{}

type sessions struct {
	key   []byte
	ended *recent.Map[string, bool]
	// known spares each request a signature check.
	known *recent.Map[string, *session]
}

func newSessions(key []byte) *sessions {
	return &sessions{key, recent.NewMap[string, bool](4096), recent.NewMap[string, *session](1024)}
}

func (s *sessions) sign(caller *access.Principal, body string) string {
	return base64.RawURLEncoding.EncodeToString(store.Sign(s.key, caller.ID+" "+body)[:18]) + "." + body
}

func (s *sessions) begin(caller *access.Principal, version string, capabilities mcp.Object) *session {
	capabilities = slices.DeleteFunc(relayable(capabilities), func(m mcp.Member) bool {
		return len(m.Value) > maxCapability || !slices.Contains([]string{"elicitation", "sampling", "roots", "extensions"}, m.Name)
	})
	var distinct mcp.Object
	for _, capability := range capabilities {
		distinct.Set(capability.Name, capability.Value)
	}
	return s.find(caller, s.sign(caller, version+"."+rand.Text()+"."+base64.RawURLEncoding.EncodeToString(distinct.JSON())))
}

// find returns nil unless the session is the caller's and has not ended.
func (s *sessions) find(caller *access.Principal, id string) *session {
	if ended, _ := s.ended.Get(id); ended {
		return nil
	}
	if known, _ := s.known.Get(id); known != nil && known.caller == caller {
		return known
	}
	_, body, _ := strings.Cut(id, ".")
	parts := strings.Split(body, ".")
	if len(parts) != 3 || !hmac.Equal([]byte(id), []byte(s.sign(caller, body))) {
		return nil
	}
	found := &session{id: id, version: parts[0], tag: parts[1], caller: caller}
	if capabilities, _ := base64.RawURLEncoding.DecodeString(parts[2]); len(capabilities) > len("{}") { // it is our own encoding
		found.capabilities = capabilities
	}
	s.known.Set(id, found)
	return found
}
