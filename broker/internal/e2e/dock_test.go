package e2e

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
)

// dock plays an AgentDock, by its wire protocol alone and with its WebSocket library. Wherever
// the real one would hang up, so does this one, and it also fails the test.
type dock struct {
	client // with its device token
	id     string
	hello  map[string]any
	// operations answer what is not built in. A dockError becomes a tool.error.
	operations map[string]func(ctx context.Context, arguments string) any
	tools      map[string]func(ctx context.Context, arguments string) any
	// deaf is how long a call runs before a cancel can reach it.
	deaf time.Duration

	files sync.Map // from id to dockFile
	runs  atomic.Int32
}

type dockError struct {
	Code     string `json:"code"`
	Message  string `json:"message"`
	Category string `json:"category,omitempty"`
}

type dockMessage struct {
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
	Error           *dockError      `json:"error,omitempty"`
}

const taskView, viewType = "ui://agentdock/task-progress", "text/html;profile=mcp-app"

func (c client) pairDock(code, name string) *dock {
	c.t.Helper()
	device := "device_" + rand.Text()
	resp := c.as("").do(http.MethodPost, "/v1/nodes/pair",
		encode(map[string]string{"code": code, "device_id": device, "name": name}), "Content-Type", "application/json")
	equal(c.t, "pairing: "+resp.body, resp.status, http.StatusCreated)
	paired := decode[struct {
		Node  struct{ ID string }
		Token string `json:"device_token"`
	}](resp.body)
	d := &dock{client: c.as(paired.Token), id: paired.Node.ID, hello: map[string]any{
		"device_id": device, "version": "0.9.2", "protocol_version": "2", "os": "darwin", "arch": "arm64",
		"tool_contract_hash": "",
		"bridge_capabilities": strings.Fields("bridge.capabilities.v1 bridge.context.local.v1 " +
			"bridge.runtime.request.v1 bridge.resource.read.v1 bridge.artifact.read.v1"),
		"ui_resources": []map[string]string{
			{"uri": taskView, "contract": "agentdock.task-progress.v1", "mime_type": viewType},
		},
	}}
	repeat := func(_ context.Context, arguments string) any { return dockResult(json.RawMessage(arguments)) }
	d.tools = map[string]func(context.Context, string) any{
		"echo": repeat, "task_manage": repeat, "agentdock_context": repeat, "file_publish": d.publishFile,
	}
	d.operations = map[string]func(context.Context, string) any{
		"tool.call": d.callTool, "artifact.read": d.readFile,
		"context.local": func(context.Context, string) any {
			return dockResult(
				json.RawMessage(
					`{"skills":[{"name":"deploy","skill_ref":"r"}],"dynamic_mcp":null,"workflow_templates":[],"rules":["be brief"],"of_tomorrow":1}`))
		},
		"resource.read": func(context.Context, string) any {
			meta := json.RawMessage(`{"ui":{"csp":{"connectDomains":["https://other.example"]}}}`)
			return map[string]any{
				"contents": []map[string]any{
					{"uri": taskView, "mimeType": viewType, "text": "<p>" + name, "_meta": meta},
				},
			}
		},
	}
	return d
}

func (w *world) newDock(name string) *dock { return w.pairDock(w.newCode().Code, name) }

// dockResult has its data twice, as the real one's does.
func dockResult(data any) any {
	text := value(json.MarshalIndent(data, "", "  "))
	return map[string]any{
		"isError": false, "structuredContent": data,
		"content": []map[string]string{{"type": "text", "text": string(text)}},
	}
}

func (d *dock) callTool(ctx context.Context, arguments string) any {
	call := decode[struct {
		Tool      string
		Arguments json.RawMessage
	}](arguments)
	if d.tools[call.Tool] == nil || decode[map[string]any](string(call.Arguments))["node_id"] != nil {
		return json.RawMessage(`{"isError":true,"content":[{"type":"text","text":"unknown tool or argument"}]}`)
	}
	d.runs.Add(1)
	return d.tools[call.Tool](ctx, string(call.Arguments))
}

type dockFile struct {
	data      []byte
	described map[string]any
}

// publishFile takes the file's size for its path.
func (d *dock) publishFile(_ context.Context, arguments string) any {
	data := randomBytes(decode[int](decode[struct{ Path string }](arguments).Path))
	sum := sha256.Sum256(data)
	id := hex.EncodeToString([]byte(rand.Text()[:16]))
	described := map[string]any{
		"artifact_id": id, "filename": "f.bin", "mime_type": "application/octet-stream", "size_bytes": len(data),
		"sha256":     hex.EncodeToString(sum[:]),
		"expires_at": time.Now().Add(time.Hour).UTC().Format(time.RFC3339), "archive": false,
		"url": "http://127.0.0.1:1/its-own",
	}
	d.files.Store(id, dockFile{data, described})
	return dockResult(described)
}

func (d *dock) file(id string) dockFile {
	found, _ := d.files.Load(id)
	file, _ := found.(dockFile)
	return file
}

func (d *dock) readFile(_ context.Context, arguments string) any {
	read := decode[struct {
		ID       string `json:"artifact_id"`
		Offset   int
		MaxBytes int `json:"max_bytes"`
	}](arguments)
	file := d.file(read.ID)
	if file.described == nil || read.Offset < 0 || read.MaxBytes < 0 || read.Offset > len(file.data) {
		return dockError{Code: "NODE_OPERATION_FAILED", Message: "找不到"}
	}
	end := min(read.Offset+min(read.MaxBytes, 512<<10), len(file.data))
	chunk := decode[map[string]any](encode(file.described))
	chunk["offset"], chunk["next_offset"], chunk["data_base64"], chunk["eof"] = read.Offset, end, file.data[read.Offset:end], end == len(file.data)
	return chunk
}

// dockLink is one connection of a dock.
type dockLink struct {
	*websocket.Conn
	ready   dockMessage
	ended   <-chan string // with the cause
	writing sync.Mutex
	// mute stops its heartbeats and its pongs.
	mute atomic.Bool
}

func (l *dockLink) send(message any) {
	l.writing.Lock()
	defer l.writing.Unlock()
	_ = l.WriteJSON(message) // the reader notices
}

func (d *dock) dial() (*dockLink, error) {
	dialer := websocket.Dialer{TLSClientConfig: d.http.Transport.(*http.Transport).TLSClientConfig.Clone()}
	dialer.TLSClientConfig.NextProtos = nil
	conn, resp, err := dialer.Dial("ws"+strings.TrimPrefix(d.url, "http")+"/v1/nodes/connect",
		http.Header{"Authorization": {"Bearer " + d.token}})
	if resp != nil {
		defer resp.Body.Close()
	}
	if errors.Is(err, websocket.ErrBadHandshake) {
		return nil, errors.New(resp.Status)
	} else if err != nil {
		return nil, err
	}
	d.t.Cleanup(func() { _ = conn.Close() })
	conn.SetReadLimit(8 << 20)
	l := &dockLink{Conn: conn}
	var tools []map[string]any
	for name := range d.tools {
		tool := map[string]any{
			"name": name, "inputSchema": json.RawMessage(`{"type":"object","properties":{}}`),
			"annotations": map[string]bool{"readOnlyHint": name == "echo"},
		}
		tools = append(tools, tool)
		if name == "task_manage" {
			tool["_meta"] = map[string]any{"ui": map[string]string{"resourceUri": taskView}}
		}
	}
	slices.SortFunc(tools, func(a, b map[string]any) int { return cmp.Compare(a["name"].(string), b["name"].(string)) })
	d.hello["tools"] = tools
	l.send(dockMessage{Type: "node.hello", ProtocolVersion: "2", Hello: d.hello})
	if err := conn.ReadJSON(&l.ready); err != nil {
		return nil, err
	}
	equal(d.t, "the first message", l.ready.Type+" "+l.ready.ProtocolVersion, "node.ready 2")
	return l, nil
}

func (d *dock) connect() *dockLink {
	d.t.Helper()
	l := value(d.dial())
	pong := l.PingHandler()
	l.SetPingHandler(func(data string) error {
		if l.mute.Load() {
			return nil
		}
		return pong(data)
	})
	l.ended = async(func() string { return d.serve(l).Error() })
	return l
}

func (d *dock) serve(l *dockLink) error {
	ctx, cancel := context.WithCancel(context.Background())
	var workers sync.WaitGroup
	defer workers.Wait()
	defer cancel()
	defer l.Close()
	workers.Go(func() {
		for tick := time.Tick(
			time.Duration(cmp.Or(max(l.ready.HeartbeatMS, 0), 30_000)) * time.Millisecond); ctx.Err() == nil; {
			select {
			case <-tick:
				if !l.mute.Load() {
					l.send(dockMessage{Type: "node.heartbeat"})
				}
			case <-ctx.Done():
			}
		}
	})
	var inFlight, cancels sync.Map
	for {
		_, data, err := l.ReadMessage()
		if errors.Is(err, websocket.ErrReadLimit) {
			d.t.Error("the broker sent over 8 MiB")
		}
		if err != nil {
			return err
		}
		var m dockMessage
		if err := json.Unmarshal(data, &m); err != nil {
			d.t.Errorf("the broker sent %.200s: %v", data, err)
			return err
		}
		if stop, running := cancels.Load(m.RequestID); running && m.Type == "tool.cancel" {
			stop.(context.CancelFunc)()
		}
		if m.Type != "tool.invoke" {
			continue
		}
		if _, taken := inFlight.LoadOrStore(m.RequestID, true); taken || m.RequestID == "" || !strings.HasPrefix(string(m.Arguments), "{") {
			d.t.Errorf("a malformed invoke: %.200s", data)
		}
		workers.Go(func() {
			call, stop := context.WithCancel(ctx)
			defer stop()
			defer time.AfterFunc(d.deaf, func() { cancels.Store(m.RequestID, stop) }).Stop()
			l.send(d.answer(call, m))
		})
	}
}

func (d *dock) answer(ctx context.Context, m dockMessage) dockMessage {
	var result any = dockError{Code: "NODE_OPERATION_FAILED", Message: fmt.Sprint("no operation ", m.Operation)}
	if operate := d.operations[m.Operation]; operate != nil {
		result = operate(ctx, string(m.Arguments))
	}
	if failure, failed := result.(dockError); failed {
		return dockMessage{Type: "tool.error", RequestID: m.RequestID, Error: &failure}
	}
	return dockMessage{Type: "tool.result", RequestID: m.RequestID, Result: result}
}

// held makes an operation or a tool wait at a gate.
func held(g *gate, answer func(context.Context, string) any) func(context.Context, string) any {
	return func(ctx context.Context, arguments string) any {
		g.started <- struct{}{}
		select {
		case <-g.open:
		case <-ctx.Done():
			g.cancelled <- struct{}{}
		}
		return answer(ctx, arguments)
	}
}
