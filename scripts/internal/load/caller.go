package load

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/origin"
)

const (
	// revision is one that every stack speaks.
	revision    = "2025-06-18"
	callTimeout = 30 * time.Second
)

// Caller makes MCP requests, one at a time, on its own connection.
type Caller struct {
	conn *conn
	node string
	// head is the request's header up to the value of Content-Length.
	head string
	ids  *atomic.Int64

	message, request, want []byte
	reply                  bytes.Buffer
}

// Callers share one MCP session.
type Callers []*Caller

// Connect opens count connections and makes the MCP handshake on the first.
func (t Target) Connect(ctx context.Context, count int) (Callers, error) {
	var callers Callers
	ids := new(atomic.Int64)
	for range count {
		conn, err := t.connect(ctx)
		if err != nil {
			callers.Close()
			return nil, err
		}
		callers = append(callers, &Caller{conn: conn, node: t.Node, head: t.postHead(""), ids: ids})
	}
	if err := callers.handshake(t); err != nil {
		callers.Close()
		return nil, fmt.Errorf("MCP handshake: %w", err)
	}
	return callers, nil
}

func (t Target) postHead(fields string) string {
	return "POST /mcp HTTP/1.1\r\nHost: " + t.Address + "\r\nAuthorization: Bearer " + t.Token +
		"\r\nContent-Type: application/json\r\nAccept: application/json, text/event-stream\r\n" + fields +
		"Content-Length: "
}

func (callers Callers) handshake(t Target) error {
	first := callers[0]
	params := `{"protocolVersion":"` + revision + `","capabilities":{},"clientInfo":{"name":"bench","version":"1"}}`
	if err := first.call("initialize", params, `"protocolVersion":"`+revision+`"`); err != nil {
		return err
	}
	fields := "Mcp-Protocol-Version: " + revision + "\r\n"
	if first.conn.session != "" {
		fields += "Mcp-Session-Id: " + first.conn.session + "\r\n"
	}
	for _, c := range callers {
		c.head = t.postHead(fields)
	}
	return first.post([]byte(`{"jsonrpc":"2.0","method":"notifications/initialized"}`), nil)
}

// Close closes every connection.
func (callers Callers) Close() {
	for _, c := range callers {
		c.conn.close()
	}
}

// post sends message, and fails unless the reply holds wanted.
func (c *Caller) post(message, want []byte) error {
	c.request = strconv.AppendInt(append(c.request[:0], c.head...), int64(len(message)), 10)
	c.request = append(append(c.request, "\r\n\r\n"...), message...)
	c.reply.Reset()
	if err := c.conn.exchange(c.request, callTimeout, &c.reply); err != nil {
		return err
	}
	if !bytes.Contains(c.reply.Bytes(), want) {
		return fmt.Errorf("the reply lacks %s: %.400s", want, c.reply.Bytes())
	}
	return nil
}

func (c *Caller) call(method, params, want string) error {
	c.message = fmt.Appendf(c.message[:0],
		`{"jsonrpc":"2.0","id":%d,"method":%q,"params":%s}`, c.ids.Add(1), method, params)
	return c.post(c.message, []byte(want))
}

// Echo calls the echo tool with a text of this call's own, and checks that it comes back.
func (c *Caller) Echo() error {
	id := c.ids.Add(1)
	c.want = fmt.Appendf(c.want[:0], `"text":"call %d of the benchmark"`, id)
	c.message = fmt.Appendf(c.message[:0],
		`{"jsonrpc":"2.0","id":%d,"method":"tools/call","params":{"name":"`+origin.Tool+
			`","arguments":{"node_id":"%s",%s}}}`, id, c.node, c.want)
	return c.post(c.message, c.want)
}

// ListTools lists the tools, and checks that echo is among them.
func (c *Caller) ListTools() error {
	return c.call("tools/list", "{}", `"name":"`+origin.Tool+`"`)
}

// Ping asks what the broker answers by itself.
func (c *Caller) Ping() error { return c.call("ping", "{}", `"result":{}`) }

// Hello calls the example plugin's tool.
func (c *Caller) Hello() error {
	return c.call("tools/call", `{"name":"hello","arguments":{"name":"Ada"}}`, `"greeting":"Hello, Ada!"`)
}

// Search asks Recall a question of plain words, and checks that something is found.
func (c *Caller) Search(question string) error {
	return c.call("tools/call", fmt.Sprintf(`{"name":"recall_search","arguments":{"query":%q}}`, question),
		`"matched_terms":[`)
}

// Publish returns the download URL of a shared file.
func (c *Caller) Publish(path string) (string, error) {
	const field = `"url":`
	params := fmt.Sprintf(`{"name":"file_publish","arguments":{"node_id":%q,"path":%q}}`, c.node, path)
	if err := c.call("tools/call", params, field); err != nil {
		return "", err
	}
	// Cutting works on JSON and on the event stream that a slow call becomes.
	_, value, _ := bytes.Cut(c.reply.Bytes(), []byte(field))
	var url string
	err := json.NewDecoder(bytes.NewReader(value)).Decode(&url)
	return url, err
}
