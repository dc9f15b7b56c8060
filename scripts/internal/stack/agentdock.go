//go:build linux

package stack

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"sync"
	"time"

	"github.com/coder/websocket"
	"github.com/coder/websocket/wsjson"

	"github.com/nexusd/nexusd/scripts/internal/client"
	"github.com/nexusd/nexusd/scripts/internal/origin"
)

// AgentDockTransport is that of a node which speaks AgentDock's protocol.
const AgentDockTransport = "agentdock"

type object = map[string]any

// agentDock simulates as much of an AgentDock as calls and the download of one file need.
type agentDock struct {
	data   []byte
	digest [sha256.Size]byte
}

type invoke struct {
	Type      string
	RequestID string `json:"request_id"`
	Arguments struct {
		Tool      string
		Arguments json.RawMessage
		Offset    int
		MaxBytes  int `json:"max_bytes"`
	}
}

func runAgentDock(args []string) error {
	endpoint, caFile, code, path := args[0], args[1], args[2], args[3]
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	ctx := context.Background()
	d := agentDock{data, sha256.Sum256(data)}
	socket, err := connectAgentDock(ctx, endpoint, caFile, code)
	var answering sync.WaitGroup
	defer answering.Wait()
	for err == nil {
		var call invoke
		err = wsjson.Read(ctx, socket, &call)
		if call.Type == "tool.invoke" {
			answering.Go(func() {
				reply := object{"type": "tool.result", "request_id": call.RequestID, "result": d.answer(call)}
				_ = wsjson.Write(ctx, socket, reply) // Read reports it
			})
		}
	}
	return err
}

func connectAgentDock(ctx context.Context, endpoint, caFile, code string) (*websocket.Conn, error) {
	const device = "device_of_the_benchmark"
	trust, err := tlsTrusting(caFile)
	if err != nil {
		return nil, err
	}
	api := client.New(client.Options{Endpoint: endpoint, TLS: trust})
	request := fmt.Sprintf(`{"code":%q,"device_id":%q,"name":%q}`, code, device, nodeName)
	var paired struct {
		Token string `json:"device_token"`
	}
	if err := api.Do(ctx, http.MethodPost, "/v1/nodes/pair", request).Decode(&paired); err != nil {
		return nil, err
	}
	header := http.Header{"Authorization": {"Bearer " + paired.Token}}
	opts := &websocket.DialOptions{HTTPClient: api.HTTP, HTTPHeader: header}
	socket, _, err := websocket.Dial(ctx, endpoint+"/v1/nodes/connect", opts) //nolint:bodyclose // the library does
	if err != nil {
		return nil, err
	}
	schema := json.RawMessage(origin.Schema)
	return socket, wsjson.Write(ctx, socket, object{"type": "node.hello", "protocol_version": "2", "hello": object{
		"device_id": device, "protocol_version": "2", "bridge_capabilities": []string{"bridge.artifact.read.v1"},
		"tools": []object{
			{"name": origin.Tool, "inputSchema": schema}, {"name": "file_publish", "inputSchema": schema},
		},
	}})
}

func (d agentDock) answer(call invoke) any {
	file := object{
		"artifact_id": "0", "filename": FileName, "size_bytes": len(d.data), "sha256": hex.EncodeToString(d.digest[:]),
		"expires_at": time.Now().Add(time.Hour),
	}
	switch asked := call.Arguments; asked.Tool {
	case origin.Tool:
		result, _ := origin.Echo(asked.Arguments) // the caller checks it
		return result
	case "file_publish":
		return object{"structuredContent": file, "content": []any{}}
	default:
		if asked.Offset == 0 && asked.MaxBytes > 0 { // as an AgentDock does
			sum := sha256.Sum256(d.data)
			file["sha256"] = hex.EncodeToString(sum[:])
		}
		file["offset"] = asked.Offset
		file["data_base64"] = d.data[asked.Offset:min(asked.Offset+asked.MaxBytes, len(d.data))]
		return file
	}
}
