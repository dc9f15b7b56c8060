package upstream

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/internal/mcp"
)

// discoverTimeout is how long a server that has answered initialize has for server/discover.
const discoverTimeout = 3 * time.Second

// protocol is a way to open a session. A Server remembers the one that worked.
type protocol int

const (
	// detectEra opens with initialize, as every server expects, and then asks a recent one about the modern era.
	detectEra protocol = iota
	legacyEra
	modernEra
	// oldSSE is the two-endpoint transport of 2024-11-05.
	oldSSE
)

func firstProtocol(config mcpconfig.Server) protocol {
	if config.SSE && config.URL != "" {
		return oldSSE
	}
	return detectEra
}

// reopenError ends a handshake that should be repeated in another protocol, on a new connection.
type reopenError struct {
	error
	with protocol
}

func (e reopenError) Unwrap() error { return e.error }

var errSpeaksModern = errors.New("it offered the modern revision, and then did not speak it")

// handshake opens the session, and sets s.protocol to the way that worked.
func (s *session) handshake(ctx context.Context) error {
	switch s.protocol {
	case modernEra:
		if err := s.openModern(ctx); err != nil {
			return reopenError{err, legacyEra}
		}
		return nil
	case oldSSE:
		if err := s.transport.(*sseTransport).open(ctx); err != nil {
			return err
		}
	}
	err := s.initialize(ctx, `{"elicitation":{"form":{},"url":{}},"sampling":{}}`)
	if isRefusal(err) { // strict decoders refuse capabilities that they do not know
		err = s.initialize(ctx, `{}`)
	}
	switch {
	case s.protocol == oldSSE:
		return err
	case err == nil && s.protocol == detectEra && s.version == mcp.LatestLegacy:
		return s.detectModern(ctx)
	case err == nil:
		s.protocol = legacyEra
		return nil
	case isRefusal(err) && s.openModern(ctx) == nil:
		s.protocol = modernEra
		return nil
	case s.http != nil && isWrongTransport(err):
		return reopenError{err, oldSSE}
	}
	return err
}

// detectModern is for a server that is new enough to survive server/discover. Most servers keep the era
// in which a connection began, so the modern one needs a new connection.
func (s *session) detectModern(ctx context.Context) error {
	s.protocol = legacyEra
	asking, cancel := context.WithTimeout(ctx, discoverTimeout)
	defer cancel()
	_, err := s.discover(asking)
	// These two are how a process of both eras refuses to change its era.
	refusal, refused := errors.AsType[*mcp.Error](err)
	keepsEra := refused && (refusal.Code == mcp.CodeInvalidRequest || refusal.Code == mcp.CodeUnsupportedVersion)
	if err == nil || keepsEra && s.http == nil {
		return reopenError{errSpeaksModern, modernEra}
	}
	// The question may have stopped a process, or made an HTTP server with one session begin another.
	probing, cancel := context.WithTimeout(ctx, discoverTimeout)
	defer cancel()
	if err := s.probe(probing); err != nil {
		return reopenError{err, legacyEra}
	}
	return nil
}

func (s *session) discover(ctx context.Context) (mcp.Object, error) {
	raw, err := s.exchange(ctx, request{version: mcp.Modern, method: "server/discover"})
	if err != nil {
		return nil, err
	}
	result := mcp.AsObject(raw)
	isModern := func(version mcp.Raw) bool { return mcp.Unquote(version) == mcp.Modern }
	if !slices.ContainsFunc(result.Array("supportedVersions"), isModern) {
		return nil, errors.New("it does not speak the modern revision")
	}
	return result, nil
}

func (s *session) openModern(ctx context.Context) error {
	result, err := s.discover(ctx)
	if err == nil {
		s.setServerInfo(mcp.Modern, result)
	}
	return err
}

func (s *session) initialize(ctx context.Context, capabilities string) error {
	raw, err := s.exchange(ctx, request{method: "initialize", params: mcp.Object{
		{Name: "protocolVersion", Value: mcp.Quote(mcp.LatestLegacy)},
		{Name: "capabilities", Value: mcp.Raw(capabilities)},
		{Name: "clientInfo", Value: s.clientInfo()},
	}})
	if err != nil {
		return err
	}
	result := mcp.AsObject(raw)
	version := result.Text("protocolVersion")
	if version == "" || version > mcp.LatestLegacy {
		return mcp.Errorf(mcp.CodeUnsupportedVersion, "it answered initialize with the version %.40q", version)
	}
	s.setServerInfo(version, result)
	if s.remote != nil {
		s.remote.legacyVersion.Store(&version)
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	// If the server minds a failure here, it refuses the next request.
	_ = s.transport.send(ctx, "", mcp.Message{Method: "notifications/initialized"}, s.header(request{}))
	return nil
}

func (s *session) setServerInfo(version string, result mcp.Object) {
	s.version = version
	s.instructions = result.Text("instructions")
	s.capabilities = result.Object("capabilities")
	s.info = result.Get("serverInfo")
	if s.info == nil {
		s.info = result.Object("_meta").Get(mcp.MetaServerInfo)
	}
}
