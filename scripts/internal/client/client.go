// Package client calls a broker's tools and routes, and tells its failures apart by their codes.
package client

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/nexusd/nexusd/internal/fault"
)

// timeout is longer than any wait of the broker's own.
const timeout = 2 * time.Minute

// The outcomes that the broker has no code for.
const (
	OK fault.Code = "ok"
	// NoAnswer is a connection that was refused or broke.
	NoAnswer fault.Code = "no answer"
	Hung     fault.Code = "hung"
	// Uncoded is a failure that came without a code.
	Uncoded fault.Code = "no code"
)

// Options say how to reach a broker.
type Options struct {
	Endpoint           string
	APIToken, MCPToken string
	TLS                *tls.Config
	HTTP2              bool
	// Dial, if set, opens the connections.
	Dial func(address string) (net.Conn, error)
}

// Client uses a broker as an MCP client and as its owner.
type Client struct {
	HTTP *http.Client
	opts Options
}

// New returns a client with its own connections.
func New(opts Options) *Client {
	transport := &http.Transport{
		TLSClientConfig: opts.TLS.Clone(), ForceAttemptHTTP2: opts.HTTP2, MaxIdleConnsPerHost: 64,
		// With a small window, a client that does not read holds the broker up, as over a slow network.
		HTTP2: &http.HTTP2Config{MaxReceiveBufferPerStream: 128 << 10, MaxReceiveBufferPerConnection: 1 << 30},
	}
	if opts.Dial != nil {
		transport.DialContext = func(_ context.Context, _, address string) (net.Conn, error) {
			return opts.Dial(address)
		}
	}
	return &Client{&http.Client{Timeout: timeout, Transport: transport}, opts}
}

// WithMCPToken returns a client with another credential on the same connections.
func (c *Client) WithMCPToken(token string) *Client {
	other := *c
	other.opts.MCPToken = token
	return &other
}

// Result is the outcome of a request.
type Result struct {
	Code fault.Code
	// Text is a tool's first text, the body of a route's answer, or what went wrong.
	Text       string
	Structured json.RawMessage
}

func (r Result) String() string { return fmt.Sprintf("%s: %.300s", r.Code, r.Text) }

// Err is nil for a result that is OK.
func (r Result) Err() error {
	if r.Code == OK {
		return nil
	}
	return errors.New(r.String())
}

// Decode reads the JSON body of a route's response.
func (r Result) Decode(into any) error {
	return cmp.Or(r.Err(), json.Unmarshal([]byte(r.Text), into))
}

// ConnError is the Result for an error of the connection.
func ConnError(err error) Result {
	if timeout, ok := err.(interface{ Timeout() bool }); ok && timeout.Timeout() {
		return Result{Code: Hung, Text: err.Error()}
	}
	return Result{Code: NoAnswer, Text: err.Error()}
}

// Open sends a request with the credential that its path needs. header has names and values in turn.
// The caller must close the body of a response, which it gets only with OK.
func (c *Client) Open(ctx context.Context, method, path, body string, header ...string) (*http.Response, Result) {
	request, err := http.NewRequestWithContext(ctx, method, c.opts.Endpoint+path, strings.NewReader(body))
	if err != nil {
		return nil, Result{Code: Uncoded, Text: err.Error()}
	}
	token := c.opts.APIToken
	if strings.HasSuffix(path, "/mcp") {
		token = c.opts.MCPToken
	}
	header = append([]string{"Authorization", "Bearer " + token, "Content-Type", "application/json"}, header...)
	for i := 0; i < len(header); i += 2 {
		request.Header.Set(header[i], header[i+1])
	}
	response, err := c.HTTP.Do(request)
	if err != nil {
		return nil, ConnError(err)
	}
	if response.StatusCode/100 == 2 {
		return response, Result{Code: OK}
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	if err != nil {
		return nil, ConnError(err)
	}
	uncoded := fault.Code(fmt.Sprint("HTTP ", response.StatusCode))
	if response.StatusCode == http.StatusBadGateway || response.StatusCode == http.StatusServiceUnavailable {
		uncoded = NoAnswer // a balancer's word for it
	}
	return nil, parseFailure(text, uncoded)
}

// parseFailure finds the code in the API's form of a failure, or in JSON-RPC's.
func parseFailure(body []byte, fallback fault.Code) Result {
	var failure struct {
		Error struct {
			Code json.RawMessage
			Data fault.Error
		}
	}
	_ = json.Unmarshal(body, &failure) // another form has no code
	return Result{
		Code: cmp.Or(failure.Error.Data.Code, fault.Code(strings.Trim(string(failure.Error.Code), `"`)), fallback),
		Text: string(body),
	}
}

// Do is Open for a body that is read whole.
func (c *Client) Do(ctx context.Context, method, path, body string, header ...string) Result {
	response, result := c.Open(ctx, method, path, body, header...)
	if response == nil {
		return result
	}
	defer response.Body.Close()
	return readAll(response.Body)
}

// buffers keep the growing of one out of the time that a long reply takes.
var buffers = sync.Pool{New: func() any { return new(bytes.Buffer) }}

func readAll(body io.Reader) Result {
	text := buffers.Get().(*bytes.Buffer)
	defer buffers.Put(text)
	text.Reset()
	if _, err := text.ReadFrom(body); err != nil {
		return ConnError(err)
	}
	return Result{Code: OK, Text: text.String()}
}

// CallMessage is the JSON-RPC message that calls a tool.
func CallMessage(tool, arguments string) string {
	const head = `{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"`
	return head + tool + `","arguments":` + arguments + `}}`
}

// Call calls a tool on /mcp.
func (c *Client) Call(ctx context.Context, tool, arguments string) Result {
	return ParseToolResult(c.Do(ctx, http.MethodPost, "/mcp", CallMessage(tool, arguments)))
}

// ParseToolResult looks into the body that answered a CallMessage.
func ParseToolResult(whole Result) Result {
	if whole.Code != OK {
		return whole
	}
	var message struct {
		Result *struct {
			Content           []struct{ Text string }
			StructuredContent json.RawMessage
			IsError           bool
			Meta              struct {
				Failure fault.Error `json:"nexusd/error"`
			} `json:"_meta"`
		}
	}
	if whole.Decode(&message) != nil || message.Result == nil || len(message.Result.Content) == 0 {
		return parseFailure([]byte(whole.Text), Uncoded)
	}
	result := Result{OK, message.Result.Content[0].Text, message.Result.StructuredContent}
	if message.Result.IsError {
		result.Code = cmp.Or(message.Result.Meta.Failure.Code, Uncoded)
	}
	return result
}

// Publish calls a tool that publishes a file, and gives the path of its download as the Text.
func (c *Client) Publish(ctx context.Context, tool, arguments string) Result {
	result := c.Call(ctx, tool, arguments)
	if result.Code != OK {
		return result
	}
	var file struct{ URL string }
	_ = json.Unmarshal(result.Structured, &file) // the URL is checked
	if path, ours := strings.CutPrefix(file.URL, c.opts.Endpoint); ours {
		return Result{Code: OK, Text: path}
	}
	return Result{Code: Uncoded, Text: "no download URL in " + result.Text}
}
