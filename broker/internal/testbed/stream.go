package testbed

import (
	"context"
	"io"
	"net/http"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// Stream is a response that is read as it comes.
type Stream struct {
	*check.Transcript
	Ended <-chan struct{}
}

// OpenStream sends a request to /mcp, which must answer 200, and reads the response in the background.
func (c Client) OpenStream(method, body string, headers ...string) Stream {
	c.T.Helper()
	return c.OpenStreamContext(c.T.Context(), method, body, headers...)
}

// OpenStreamContext is OpenStream for a response that the end of ctx breaks.
func (c Client) OpenStreamContext(ctx context.Context, method, body string, headers ...string) Stream {
	c.T.Helper()
	resp := must.Get(c.Open(ctx, method, "/mcp", body, headers...)) //nolint:bodyclose // its reader does
	check.Equal(c.T, "the stream's status", resp.StatusCode, http.StatusOK)
	read := &check.Transcript{}
	return Stream{read, Async(func() struct{} {
		defer resp.Body.Close()
		_, _ = io.Copy(read, resp.Body) // the tests check what arrived
		return struct{}{}
	})}
}

// Listen opens a modern subscriptions/listen stream. notifications is its filter, as JSON.
func (c Client) Listen(notifications string) Stream {
	body := RPC(`"L"`, "subscriptions/listen", `{"notifications":`+notifications+`,`+ModernMeta+`}`)
	return c.OpenStream(http.MethodPost, body,
		append(ModernHeaders("subscriptions/listen", ""), "Accept", "text/event-stream")...)
}

// Count returns how often a text has arrived.
func (s Stream) Count(what string) int { return strings.Count(s.String(), what) }

// ToolsChanged is the notification of a new tool list.
const ToolsChanged = "notifications/tools/list_changed"
