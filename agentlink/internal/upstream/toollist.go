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
	relistenAfter = time.Second
	// streamHeadStart is how long the first request waits for the stream on which some servers answer.
	streamHeadStart = 250 * time.Millisecond
	// pollEvery applies to an HTTP server that has no stream for list changes.
	pollEvery = 30 * time.Second
	maxPages  = 10_000
)

// startListening runs listen until the session ends.
func (s *session) startListening(ctx context.Context) {
	opened := make(chan struct{}, 1)
	s.workers.Go(func() { s.listen(opened) })
	if s.http != nil && s.version != mcp.Modern {
		sleep(ctx, streamHeadStart, opened)
	}
}

// listen holds the server's stream of list changes open. Whenever that ends the
// tools are listed again, which also finds out whether the server is still there.
func (s *session) listen(opened chan struct{}) {
	var wanted mcp.Object
	for _, list := range []string{"tools", "prompts", "resources"} {
		if s.capabilities.Object(list).Flag("listChanged") {
			wanted.Set(list+"ListChanged", mcp.Raw("true"))
		}
	}
	if s.http == nil && (s.version != mcp.Modern || wanted == nil) {
		return // its one stream carries whatever there is
	}
	for {
		began := time.Now()
		err := errNoStream
		switch {
		case s.version != mcp.Modern:
			err = s.http.listen(s.ctx, func() { clock.Wake(opened) })
		case wanted != nil:
			_, err = s.ownRequest(s.ctx, mcp.Listen, mcp.Object{{Name: "notifications", Value: wanted.JSON()}})
		}
		pause := max(relistenAfter-time.Since(began), 0)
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
	// Some servers have tools without saying so. One of prompts or resources alone may refuse in any way, or be silent.
	undeclared := len(s.capabilities) > 0 && s.capabilities.Get("tools") == nil
	if undeclared {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, s.opts.pingTimeout)
		defer cancel()
	}
	for size := 0; ; {
		raw, err := s.ownRequest(ctx, "tools/list", params)
		if err != nil && string(params.Get("cursor")) == `""` && s.ctx.Err() == nil {
			raw, err = mcp.Raw("{}"), nil // it meant the end
		}
		refusal, refused := errors.AsType[*mcp.Error](err)
		if refused && isUnknownMethod(refusal) || undeclared && (refused || errors.Is(err, context.DeadlineExceeded)) {
			return s.learnTools(tools), nil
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
			return s.learnTools(deduplicate(tools)), nil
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

// toolFacts is what calls must know of the tools, by name.
type toolFacts struct {
	headers  map[string][]mcp.ParamHeader
	taskOnly map[string]bool
}

func (s *session) isTaskOnly(tool string) bool {
	facts := s.tools.Load()
	return facts != nil && facts.taskOnly[tool]
}

// learnTools notes the tools' facts, and returns them as the broker can call them: none needs a task there.
func (s *session) learnTools(tools []mcp.Raw) []mcp.Raw {
	facts := &toolFacts{headers: map[string][]mcp.ParamHeader{}, taskOnly: map[string]bool{}}
	for i, raw := range tools {
		tool := mcp.AsObject(raw)
		if s.http != nil && s.version == mcp.Modern {
			facts.headers[tool.Text("name")] = mcp.ParamHeaders(tool.Object("inputSchema"))
		}
		if tool.Object("execution").Text("taskSupport") == "required" {
			facts.taskOnly[tool.Text("name")] = true
			tools[i] = mcp.WithOptionalTask(raw)
		}
	}
	s.tools.Store(facts)
	return tools
}
