package testbed

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gorilla/websocket"

	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// AgentDock is a mock AgentDock node, built from its wire protocol alone and with its WebSocket library. Wherever the
// real one would hang up, so does this one, and it also fails the test.
type AgentDock struct {
	Client // with its device token
	ID     string
	Hello  map[string]any
	// Operations answer what is not built in. A dockError becomes a tool.error.
	Operations map[string]func(ctx context.Context, arguments string) any
	Tools      map[string]func(ctx context.Context, arguments string) any
	// Descriptions has those of the tools that have one.
	Descriptions map[string]string
	// CancelDelay is how long a call runs before a cancel can reach it.
	CancelDelay time.Duration

	Files sync.Map // from id to dockFile
	Runs  atomic.Int32
}

// AgentDockError is a failure that an operation returns.
type AgentDockError struct {
	Code     string `json:"code"`
	Message  string `json:"message"`
	Category string `json:"category,omitempty"`
}

// AgentDockMessage is any message of AgentDock's protocol.
type AgentDockMessage struct {
	Type            string          `json:"type"`
	ProtocolVersion string          `json:"protocol_version,omitempty"`
	HeartbeatMS     int             `json:"heartbeat_ms,omitempty"`
	PublicURL       string          `json:"public_url,omitempty"`
	RequestID       string          `json:"request_id,omitempty"`
	Operation       string          `json:"operation,omitempty"`
	Arguments       json.RawMessage `json:"arguments,omitempty"`
	Traceparent     string          `json:"traceparent,omitempty"`
	Hello           map[string]any  `json:"hello,omitempty"`
	Result          any             `json:"result,omitempty"`
	Error           *AgentDockError `json:"error,omitempty"`
}

// The one view that an AgentDock offers.
const (
	TaskViewURI  = "ui://agentdock/task-progress"
	ViewMIMEType = "text/html;profile=mcp-app"
)

// PairAgentDock pairs a mock AgentDock with the tools echo, task_manage and file_publish. It is yet to connect.
func (c Client) PairAgentDock(code, name string) *AgentDock {
	c.T.Helper()
	device := "device_" + rand.Text()
	resp := c.WithToken("").Do(http.MethodPost, "/v1/nodes/pair",
		must.Encode(map[string]string{"code": code, "device_id": device, "name": name}),
		"Content-Type", "application/json")
	check.Equal(c.T, "pairing: "+resp.Body, resp.Status, http.StatusCreated)
	paired := must.Decode[struct {
		Node  struct{ ID string }
		Token string `json:"device_token"`
	}](resp.Body)
	ad := &AgentDock{Client: c.WithToken(paired.Token), ID: paired.Node.ID, Hello: map[string]any{
		"device_id": device, "version": "0.9.2", "protocol_version": "2", "os": "darwin", "arch": "arm64",
		"tool_contract_hash": "",
		"bridge_capabilities": strings.Fields("bridge.capabilities.v1 bridge.context.local.v1 " +
			"bridge.runtime.request.v1 bridge.resource.read.v1 bridge.artifact.read.v1"),
		"ui_resources": []map[string]string{
			{"uri": TaskViewURI, "contract": "agentdock.task-progress.v1", "mime_type": ViewMIMEType},
		},
	}}
	repeat := func(_ context.Context, arguments string) any { return AgentDockResult(json.RawMessage(arguments)) }
	ad.Tools = map[string]func(context.Context, string) any{
		"echo": repeat, "task_manage": repeat, "agentdock_context": repeat, "file_publish": ad.publishFile,
	}
	ad.Operations = map[string]func(context.Context, string) any{
		"tool.call": ad.callTool, "artifact.read": ad.ReadFile,
		"context.local": func(context.Context, string) any {
			return AgentDockResult(json.RawMessage(`{"skills":[{"name":"deploy","skill_ref":"r"}],"dynamic_mcp":null,` +
				`"workflow_templates":[],"rules":["be brief"],"of_tomorrow":1}`))
		},
		"resource.read": func(context.Context, string) any {
			meta := json.RawMessage(`{"ui":{"csp":{"connectDomains":["https://other.example"]}}}`)
			return map[string]any{
				"contents": []map[string]any{
					{"uri": TaskViewURI, "mimeType": ViewMIMEType, "text": "<p>" + name, "_meta": meta},
				},
			}
		},
	}
	return ad
}

// NewAgentDock pairs a mock AgentDock, which is yet to connect.
func (b *Broker) NewAgentDock(name string) *AgentDock {
	return b.PairAgentDock(b.NewPairingCode().Code, name)
}

// AgentDockResult is a tool's result with data as both text and structured content, as the real AgentDock sends it.
func AgentDockResult(data any) any {
	text := must.Get(json.MarshalIndent(data, "", "  "))
	return map[string]any{
		"isError": false, "structuredContent": data,
		"content": []map[string]string{{"type": "text", "text": string(text)}},
	}
}

func (ad *AgentDock) callTool(ctx context.Context, arguments string) any {
	call := must.Decode[struct {
		Tool      string
		Arguments json.RawMessage
	}](arguments)
	if ad.Tools[call.Tool] == nil || must.Decode[map[string]any](string(call.Arguments))["node_id"] != nil {
		return json.RawMessage(`{"isError":true,"content":[{"type":"text","text":"unknown tool or argument"}]}`)
	}
	ad.Runs.Add(1)
	return ad.Tools[call.Tool](ctx, string(call.Arguments))
}

// AgentDockFile is a file that an AgentDock has published.
type AgentDockFile struct {
	Data      []byte
	described map[string]any
}

// publishFile takes the file's size for its path.
func (ad *AgentDock) publishFile(_ context.Context, arguments string) any {
	data := RandomBytes(must.Decode[int](must.Decode[struct{ Path string }](arguments).Path))
	sum := sha256.Sum256(data)
	id := hex.EncodeToString([]byte(rand.Text()[:16]))
	described := map[string]any{
		"artifact_id": id, "filename": "f.bin", "mime_type": "application/octet-stream", "size_bytes": len(data),
		"sha256":     hex.EncodeToString(sum[:]),
		"expires_at": time.Now().Add(time.Hour).UTC().Format(time.RFC3339), "archive": false,
		"url": "http://127.0.0.1:1/its-own",
	}
	ad.Files.Store(id, AgentDockFile{data, described})
	return AgentDockResult(described)
}

// File returns the published file with this artifact id.
func (ad *AgentDock) File(id string) AgentDockFile {
	found, _ := ad.Files.Load(id)
	file, _ := found.(AgentDockFile)
	return file
}

// ReadFile is the operation artifact.read.
func (ad *AgentDock) ReadFile(_ context.Context, arguments string) any {
	read := must.Decode[struct {
		ID       string `json:"artifact_id"`
		Offset   int
		MaxBytes int `json:"max_bytes"`
	}](arguments)
	file := ad.File(read.ID)
	if file.described == nil || read.Offset < 0 || read.MaxBytes < 0 || read.Offset > len(file.Data) {
		return AgentDockError{Code: "NODE_OPERATION_FAILED", Message: "找不到"}
	}
	end := min(read.Offset+min(read.MaxBytes, 512<<10), len(file.Data))
	chunk := must.Decode[map[string]any](must.Encode(file.described))
	chunk["offset"] = read.Offset
	chunk["next_offset"] = end
	chunk["data_base64"] = file.Data[read.Offset:end]
	chunk["eof"] = end == len(file.Data)
	return chunk
}

// AgentDockLink is one connection of an AgentDock.
type AgentDockLink struct {
	*websocket.Conn
	Ready   AgentDockMessage
	Ended   <-chan string // with the cause
	writing sync.Mutex
	// Mute stops its heartbeats and its pongs.
	Mute atomic.Bool
}

// Send writes a message as JSON.
func (l *AgentDockLink) Send(message any) {
	l.writing.Lock()
	defer l.writing.Unlock()
	_ = l.WriteJSON(message) // the reader notices
}

// Dial opens a link and completes the handshake, but serves nothing.
func (ad *AgentDock) Dial() (*AgentDockLink, error) {
	dialer := websocket.Dialer{TLSClientConfig: ad.HTTP.Transport.(*http.Transport).TLSClientConfig.Clone()}
	dialer.TLSClientConfig.NextProtos = nil
	conn, resp, err := dialer.Dial("ws"+strings.TrimPrefix(ad.URL, "http")+"/v1/nodes/connect",
		http.Header{"Authorization": {"Bearer " + ad.Token}})
	if resp != nil {
		defer resp.Body.Close()
	}
	if errors.Is(err, websocket.ErrBadHandshake) {
		return nil, errors.New(resp.Status)
	} else if err != nil {
		return nil, err
	}
	ad.T.Cleanup(func() { _ = conn.Close() })
	conn.SetReadLimit(8 << 20)
	l := &AgentDockLink{Conn: conn}
	var tools []map[string]any
	for name := range ad.Tools {
		tool := map[string]any{
			"name": name, "inputSchema": json.RawMessage(`{"type":"object","properties":{}}`),
			"annotations": map[string]bool{"readOnlyHint": name == "echo"},
		}
		tools = append(tools, tool)
		if description := ad.Descriptions[name]; description != "" {
			tool["description"] = description
		}
		if name == "task_manage" {
			tool["_meta"] = map[string]any{"ui": map[string]string{"resourceUri": TaskViewURI}}
		}
	}
	slices.SortFunc(tools, func(a, b map[string]any) int { return cmp.Compare(a["name"].(string), b["name"].(string)) })
	ad.Hello["tools"] = tools
	l.Send(AgentDockMessage{Type: "node.hello", ProtocolVersion: "2", Hello: ad.Hello})
	if err := conn.ReadJSON(&l.Ready); err != nil {
		return nil, err
	}
	check.Equal(ad.T, "the first message", l.Ready.Type+" "+l.Ready.ProtocolVersion, "node.ready 2")
	return l, nil
}

// Connect opens a link and serves it until it ends.
func (ad *AgentDock) Connect() *AgentDockLink {
	ad.T.Helper()
	l := must.Get(ad.Dial())
	pong := l.PingHandler()
	l.SetPingHandler(func(data string) error {
		if l.Mute.Load() {
			return nil
		}
		return pong(data)
	})
	l.Ended = Async(func() string { return ad.serve(l).Error() })
	return l
}

func (ad *AgentDock) serve(l *AgentDockLink) error {
	ctx, cancel := context.WithCancel(context.Background())
	var workers sync.WaitGroup
	defer workers.Wait()
	defer cancel()
	defer l.Close()
	workers.Go(func() {
		tick := time.Tick(time.Duration(cmp.Or(max(l.Ready.HeartbeatMS, 0), 30_000)) * time.Millisecond)
		for ctx.Err() == nil {
			select {
			case <-tick:
				if !l.Mute.Load() {
					l.Send(AgentDockMessage{Type: "node.heartbeat"})
				}
			case <-ctx.Done():
			}
		}
	})
	var inFlight, cancels sync.Map
	for {
		_, data, err := l.ReadMessage()
		if errors.Is(err, websocket.ErrReadLimit) {
			ad.T.Error("the broker sent over 8 MiB")
		}
		if err != nil {
			return err
		}
		var m AgentDockMessage
		if err := json.Unmarshal(data, &m); err != nil {
			ad.T.Errorf("the broker sent %.200s: %v", data, err)
			return err
		}
		if stop, running := cancels.Load(m.RequestID); running && m.Type == "tool.cancel" {
			stop.(context.CancelFunc)()
		}
		if m.Type != "tool.invoke" {
			continue
		}
		_, taken := inFlight.LoadOrStore(m.RequestID, true)
		if taken || m.RequestID == "" || !strings.HasPrefix(string(m.Arguments), "{") {
			ad.T.Errorf("a malformed invoke: %.200s", data)
		}
		workers.Go(func() {
			call, stop := context.WithCancel(ctx)
			defer stop()
			defer time.AfterFunc(ad.CancelDelay, func() { cancels.Store(m.RequestID, stop) }).Stop()
			l.Send(ad.answer(call, m))
		})
	}
}

func (ad *AgentDock) answer(ctx context.Context, m AgentDockMessage) AgentDockMessage {
	var result any = AgentDockError{Code: "NODE_OPERATION_FAILED", Message: fmt.Sprint("no operation ", m.Operation)}
	if operate := ad.operation(m.Operation); operate != nil {
		result = operate(ctx, string(m.Arguments))
	}
	if failure, failed := result.(AgentDockError); failed {
		return AgentDockMessage{Type: "tool.error", RequestID: m.RequestID, Error: &failure}
	}
	return AgentDockMessage{Type: "tool.result", RequestID: m.RequestID, Result: result}
}

// Gated makes an operation or a tool wait at a gate.
func Gated(g *mock.Gate, answer func(context.Context, string) any) func(context.Context, string) any {
	return func(ctx context.Context, arguments string) any {
		g.Started <- struct{}{}
		select {
		case <-g.Open:
		case <-ctx.Done():
			g.Cancelled <- struct{}{}
		}
		return answer(ctx, arguments)
	}
}

// Callback makes a request such as "GET /v1/recall" as a node. It checks the status, that the answer is a JSON object,
// and that it contains parts. Callback makes a request such as "GET /v1/recall" as a node. It checks the status, that
// the answer is a JSON object, and that it contains parts.
func (d *Daemon) Callback(ad Client, request, body string, status int, parts ...string) string {
	d.T.Helper()
	method, target, _ := strings.Cut(request, " ")
	resp := ad.Do(method, target, body, "Accept", "application/json")
	must.Do(resp.Err)
	check.Equal(d.T, request+" "+body+": "+resp.Body, resp.Status, status)
	check.Equal(d.T, request+" answers with an object", json.Unmarshal([]byte(resp.Body), &map[string]any{}), nil)
	check.Contains(d.T, resp.Body, parts...)
	return resp.Body
}

// operation puts a real AgentDock's checks in front of whatever a test serves.
func (ad *AgentDock) operation(name string) func(context.Context, string) any {
	operate := ad.Operations[name]
	if operate == nil || name != "runtime.request" {
		return operate
	}
	return func(ctx context.Context, arguments string) any {
		if err := checkServerRequest(arguments); err != nil {
			return AgentDockError{Code: "INVALID_MCP_REQUEST", Message: err.Error(), Category: "validation"}
		}
		return operate(ctx, arguments)
	}
}

// checkServerRequest refuses an unknown field, and a new server that has no description.
func checkServerRequest(arguments string) error {
	request := must.Decode[struct {
		Method, Path string
		Body         json.RawMessage
	}](arguments)
	if request.Method != http.MethodPost || request.Path != "/internal/runtime/mcp" {
		return nil
	}
	known := strings.Fields("action name description transport url command args cwd header_env env_from_env " +
		"enabled timeout_ms key value callback_id")
	body := must.Decode[map[string]any](string(request.Body))
	for name := range body {
		if !slices.Contains(known, name) {
			return fmt.Errorf("unknown field %q", name)
		}
	}
	if description, _ := body["description"].(string); body["action"] == "add" && strings.TrimSpace(description) == "" {
		return errors.New("a description is required")
	}
	return nil
}

// ServeRuntime answers runtime requests from a table by method and literal path, and returns the requests.
func (ad *AgentDock) ServeRuntime(answers map[string]string) <-chan string {
	asked := make(chan string, 99)
	ad.Operations["runtime.request"] = func(_ context.Context, arguments string) any {
		request := must.Decode[struct {
			Method, Path string
			Query        map[string][]string
			Body         json.RawMessage
		}](arguments)
		route := request.Method + " " + strings.TrimPrefix(request.Path, "/internal/runtime")
		asked <- fmt.Sprint(route, " ", request.Query, " ", string(request.Body))
		if answers[route] == "" {
			return AgentDockError{Code: "TASK_NOT_FOUND", Message: "没有", Category: "not_found"}
		}
		return json.RawMessage(answers[route])
	}
	return asked
}

// NewAgentDock pairs a mock AgentDock, which is yet to connect.
func (d *Daemon) NewAgentDock(name, flags string) *AgentDock {
	return d.PairAgentDock(must.Decode[struct{ Code string }](d.Sh("nexusd pair --json "+flags)).Code, name)
}
