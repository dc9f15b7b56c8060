// Package origin is the MCP server behind every stack: a bare JSON-RPC handler
// with one tool, so that the benchmark measures the path and not the server.
package origin

import (
	"bufio"
	"encoding/json"
	"io"
	"net/http"
	"strconv"
)

// The one tool.
const (
	Tool   = "echo"
	Schema = `{"type":"object","properties":{"text":{"type":"string"}},"required":["text"]}`
)

// FilesPath is where Handler serves its folder.
const FilesPath = "/files/"

const codeParse, codeMethodNotFound, codeInvalidParams = -32700, -32601, -32602

// Echo is the tool's work, wherever it is served.
func Echo(arguments json.RawMessage) (json.RawMessage, error) {
	var content struct {
		Type string `json:"type"`
		Text string `json:"text"`
	}
	if err := json.Unmarshal(arguments, &content); err != nil {
		return nil, err
	}
	content.Type = "text"
	encoded, err := json.Marshal(content)
	return json.RawMessage(`{"content":[` + string(encoded) + `]}`), err
}

type request struct {
	ID     json.RawMessage `json:"id"`
	Method string          `json:"method"`
	Params struct {
		Name      string          `json:"name"`
		Arguments json.RawMessage `json:"arguments"`
		Version   string          `json:"protocolVersion"`
	} `json:"params"`
}

// answer returns nil for a notification.
func answer(message []byte) []byte {
	var r request
	var outcome string
	switch err := json.Unmarshal(message, &r); {
	case err != nil:
		r.ID, outcome = json.RawMessage("null"), failure(codeParse, "parse error")
	case r.ID == nil:
		return nil
	default:
		outcome = r.run()
	}
	return []byte(`{"jsonrpc":"2.0","id":` + string(r.ID) + `,` + outcome + "}\n")
}

func (r *request) run() string {
	switch r.Method {
	case "initialize":
		return `"result":{"protocolVersion":` + strconv.Quote(r.Params.Version) +
			`,"capabilities":{"tools":{}},"serverInfo":{"name":"origin","version":"1"}}`
	case "tools/list":
		return `"result":{"tools":[{"name":"` + Tool + `","inputSchema":` + Schema + `}]}`
	case "tools/call":
		result, err := Echo(r.Params.Arguments)
		if err != nil || r.Params.Name != Tool {
			return failure(codeInvalidParams, "unknown tool or bad arguments")
		}
		return `"result":` + string(result)
	}
	return failure(codeMethodNotFound, "method not found")
}

func failure(code int, message string) string {
	return `"error":{"code":` + strconv.Itoa(code) + `,"message":"` + message + `"}`
}

// Handler serves MCP on /mcp, and the files in folder.
func Handler(folder string) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET "+FilesPath, http.StripPrefix(FilesPath, http.FileServer(http.Dir(folder))))
	// The pattern makes the mux answer other methods with 405.
	mux.HandleFunc("POST /mcp", func(w http.ResponseWriter, r *http.Request) {
		message, _ := io.ReadAll(r.Body) // a cut message fails to parse
		reply := answer(message)
		if reply == nil {
			w.WriteHeader(http.StatusAccepted)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		_, _ = w.Write(reply) // the client checks what it gets
	})
	return mux
}

// ServeLines serves MCP's stdio transport until in ends.
func ServeLines(in io.Reader, out io.Writer) error {
	lines := bufio.NewScanner(in)
	for lines.Scan() {
		if reply := answer(lines.Bytes()); reply != nil {
			if _, err := out.Write(reply); err != nil {
				return err
			}
		}
	}
	return lines.Err()
}
