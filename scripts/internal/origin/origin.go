// Package origin is the MCP server behind every stack: a bare JSON-RPC handler
// with one tool, so that the benchmark measures the path and not the server.
package origin

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"io"
	"net/http"
	"os"
	"slices"
	"strconv"

	"golang.org/x/sync/errgroup"

	"github.com/nexusd/nexusd/internal/mcp"
)

// The one tool.
const (
	Tool   = "echo"
	Schema = `{"type":"object","properties":{"text":{"type":"string"}},"required":["text"]}`
)

// FilesPath is where Handler serves its folder.
const FilesPath = "/files/"

// ToolFunc runs the tool. It is Echo, or a wrapper of Echo.
type ToolFunc func(arguments json.RawMessage) (json.RawMessage, error)

// Echo is the tool's work, wherever it is served. Asked for a sample, it returns that in place of the text.
func Echo(arguments json.RawMessage) (json.RawMessage, error) {
	var content struct {
		Type   string  `json:"type"`
		Text   string  `json:"text"`
		Sample *Sample `json:"sample,omitempty"`
	}
	if err := json.Unmarshal(arguments, &content); err != nil {
		return nil, err
	}
	if content.Sample != nil {
		return content.Sample.Result(), nil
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
func answer(message []byte, tool ToolFunc) []byte {
	var r request
	var member string
	var value []byte
	err := json.Unmarshal(message, &r)
	switch {
	case err != nil:
		r.ID = json.RawMessage("null")
		member, value = failure(mcp.CodeParse, "parse error")
	case r.ID == nil:
		return nil
	default:
		member, value = r.run(tool)
	}
	return slices.Concat([]byte(`{"jsonrpc":"2.0","id":`+string(r.ID)+`,"`+member+`":`), value, []byte("}\n"))
}

// run returns the name and value of the reply's member that has the outcome.
func (r *request) run(tool ToolFunc) (string, []byte) {
	switch r.Method {
	case "initialize":
		return "result", []byte(`{"protocolVersion":` + strconv.Quote(r.Params.Version) +
			`,"capabilities":{"tools":{}},"serverInfo":{"name":"origin","version":"1"}}`)
	case "tools/list":
		return "result", []byte(`{"tools":[{"name":"` + Tool + `","inputSchema":` + Schema + `}]}`)
	case "tools/call":
		result, err := tool(r.Params.Arguments)
		if err != nil || r.Params.Name != Tool {
			return failure(mcp.CodeInvalidParams, "unknown tool or bad arguments")
		}
		return "result", result
	}
	return failure(mcp.CodeMethodNotFound, "method not found")
}

func failure(code int, message string) (string, []byte) {
	return "error", []byte(`{"code":` + strconv.Itoa(code) + `,"message":"` + message + `"}`)
}

// Handler serves MCP on /mcp, and the files in folder.
func Handler(folder string) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET "+FilesPath, http.StripPrefix(FilesPath, http.FileServer(http.Dir(folder))))
	// The pattern makes the mux answer other methods with 405.
	mux.HandleFunc("POST /mcp", func(w http.ResponseWriter, r *http.Request) {
		message, _ := io.ReadAll(r.Body) // a cut message fails to parse
		reply := answer(message, Echo)
		if reply == nil {
			w.WriteHeader(http.StatusAccepted)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		w.Header().Set("Content-Length", strconv.Itoa(len(reply)))
		_, _ = w.Write(reply) // the client checks what it gets
	})
	return mux
}

// ServeStdio serves MCP on standard input and output, until the input ends.
func ServeStdio(tool ToolFunc) error {
	lines := bufio.NewScanner(os.Stdin)
	for lines.Scan() {
		if reply := answer(lines.Bytes(), tool); reply != nil {
			if _, err := os.Stdout.Write(reply); err != nil {
				return err
			}
		}
	}
	return lines.Err()
}

// ServeStdioInParallel is ServeStdio for a tool that may take long.
func ServeStdioInParallel(tool ToolFunc) error {
	var calls errgroup.Group
	lines := bufio.NewScanner(os.Stdin)
	for lines.Scan() {
		message := bytes.Clone(lines.Bytes())
		calls.Go(func() error {
			_, err := os.Stdout.Write(answer(message, tool)) // a File does not mix writes
			return err
		})
	}
	return cmp.Or(lines.Err(), calls.Wait())
}
