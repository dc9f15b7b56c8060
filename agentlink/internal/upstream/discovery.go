package upstream

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	// probeTimeout is how long a server has to answer server/discover before initialize is tried.
	probeTimeout  = time.Second
	relistenAfter = time.Second
	// pollEvery applies to an HTTP server that has no stream for list changes.
	pollEvery = 30 * time.Second
	maxPages  = 10_000
)

// handshake learns the server's era. Without probe it starts as a legacy client.
func (s *session) handshake(ctx context.Context, probe bool) error {
	probeCtx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	if probe && s.discover(probeCtx) == nil {
		return nil
	}
	err := s.initialize(ctx)
	// A modern server that was only slow to start refuses initialize.
	if err != nil && s.ctx.Err() == nil && s.discover(ctx) == nil {
		return nil
	}
	return err
}

func (s *session) discover(ctx context.Context) error {
	raw, err := s.request(ctx, request{version: mcp.Modern, method: "server/discover"})
	if err != nil {
		return err
	}
	result := mcp.AsObject(raw)
	isModern := func(version mcp.Raw) bool { return mcp.Unquote(version) == mcp.Modern }
	if !slices.ContainsFunc(result.Array("supportedVersions"), isModern) {
		return errors.New("it does not speak the modern revision")
	}
	s.setServerInfo(mcp.Modern, result)
	return nil
}

func (s *session) initialize(ctx context.Context) error {
	raw, err := s.request(ctx, request{method: "initialize", params: mcp.Object{
		{Name: "protocolVersion", Value: mcp.Quote(mcp.LatestLegacy)},
		{Name: "capabilities", Value: mcp.Raw(`{"elicitation":{"form":{},"url":{}},"sampling":{}}`)},
		{Name: "clientInfo", Value: s.clientInfo()},
	}})
	if err != nil {
		return err
	}
	result := mcp.AsObject(raw)
	version := result.Text("protocolVersion")
	if version == "" || version > mcp.LatestLegacy {
		return fmt.Errorf("it answered initialize with the protocol version %q", version)
	}
	s.setServerInfo(version, result)
	if s.http != nil {
		s.http.legacyVersion.Store(&version)
	}
	s.sendNotice("", mcp.Message{Method: "notifications/initialized"})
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

// listen holds the server's stream of list changes open. Whenever that ends the
// tools are listed again, which also finds out whether the server is still there.
func (s *session) listen() {
	var wanted mcp.Object
	for _, list := range []string{"tools", "prompts", "resources"} {
		if s.capabilities.Object(list).Flag("listChanged") {
			wanted.Set(list+"ListChanged", mcp.Raw("true"))
		}
	}
	if s.http == nil && (s.version != mcp.Modern || wanted == nil) {
		return // stdout carries whatever there is
	}
	for {
		opened := time.Now()
		err := errNoStream
		switch {
		case s.version != mcp.Modern:
			err = s.http.listen(s.ctx)
		case wanted != nil:
			_, err = s.ownRequest(s.ctx, mcp.Listen, mcp.Object{{Name: "notifications", Value: wanted.JSON()}})
		}
		pause := max(relistenAfter-time.Since(opened), 0)
		if isRefusal(err) || errors.Is(err, errNoStream) {
			pause = pollEvery
		}
		if !sleep(s.ctx, pause, nil) {
			return
		}
		clock.Wake(s.changed)
	}
}

// listTools reads every page of the server's tools.
func (s *session) listTools(ctx context.Context) ([]mcp.Raw, error) {
	tools := []mcp.Raw{}
	seen := map[string]bool{}
	var params mcp.Object
	for size := 0; ; {
		raw, err := s.ownRequest(ctx, "tools/list", params)
		if refusal, ok := errors.AsType[*mcp.Error](err); ok && refusal.Code == mcp.CodeMethodNotFound {
			return tools, nil // a server of prompts or resources only
		}
		if err != nil {
			return nil, fmt.Errorf("listing its tools: %w", err)
		}
		size += len(raw)
		if size > wire.MaxManifest || len(seen) > maxPages {
			return nil, fmt.Errorf("its tool list is over %d MiB or %d pages", wire.MaxManifest>>20, maxPages)
		}
		page := mcp.AsObject(raw)
		tools = append(tools, page.Array("tools")...)
		// An empty cursor is a cursor, but some servers mean it as the end and start
		// over when given it. Stopping at a repeat serves both.
		cursor := page.Get("nextCursor")
		if mcp.Absent(cursor) || seen[string(cursor)] {
			tools = deduplicate(tools)
			s.cacheParamHeaders(tools)
			return tools, nil
		}
		seen[string(cursor)] = true
		params = mcp.Object{{Name: "cursor", Value: cursor}}
	}
}

func deduplicate(tools []mcp.Raw) []mcp.Raw {
	seen := make(map[string]bool, len(tools))
	return slices.DeleteFunc(tools, func(tool mcp.Raw) bool {
		repeated := seen[string(tool)]
		seen[string(tool)] = true
		return repeated
	})
}

func (s *session) cacheParamHeaders(tools []mcp.Raw) {
	headers := map[string][]mcp.ParamHeader{}
	if s.http != nil && s.version == mcp.Modern {
		for _, raw := range tools {
			tool := mcp.AsObject(raw)
			headers[tool.Text("name")] = mcp.ParamHeaders(tool.Object("inputSchema"))
		}
	}
	s.headers.Store(&headers)
}
