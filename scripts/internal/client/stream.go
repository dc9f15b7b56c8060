package client

import (
	"bufio"
	"context"
	"io"
	"strings"

	"github.com/nexusd/nexusd/internal/mcp"
)

// Event is one event of a stream.
type Event struct{ ID, Data string }

// Exchange is Do on /mcp for a client that accepts streams. The Text is the JSON-RPC response. onEvent gets each event
// before that one, and may return false to break the connection, which is a NoAnswer.
func (c *Client) Exchange(ctx context.Context, method, body string, onEvent func(Event) bool, header ...string) Result {
	header = append([]string{"Accept", "application/json, text/event-stream"}, header...)
	response, result := c.Open(ctx, method, "/mcp", body, header...)
	if response == nil {
		return result
	}
	defer response.Body.Close()
	if !strings.HasPrefix(response.Header.Get("Content-Type"), "text/event-stream") {
		return readAll(response.Body)
	}
	var event Event
	for lines := bufio.NewReader(response.Body); ; {
		line, err := lines.ReadString('\n')
		if err != nil {
			return ConnError(err)
		}
		switch name, value, _ := strings.Cut(strings.TrimSuffix(line, "\n"), ": "); {
		case name == "id":
			event.ID = value
		case name == "data":
			event.Data = value
		case line != "\n" || event == Event{}:
		case event.Data != "" && mcp.AsObject(mcp.Raw(event.Data)).Get("method") == nil:
			return Result{Code: OK, Text: event.Data}
		case onEvent != nil && !onEvent(event):
			return ConnError(io.ErrClosedPipe)
		default:
			event = Event{}
		}
	}
}

// ParseResult looks into a JSON-RPC response, and gives its result as Structured.
func ParseResult(whole Result) Result {
	if whole.Code != OK {
		return whole
	}
	if whole.Structured = mcp.AsObject(mcp.Raw(whole.Text)).Get("result"); whole.Structured == nil {
		return parseFailure([]byte(whole.Text), Uncoded)
	}
	return whole
}
