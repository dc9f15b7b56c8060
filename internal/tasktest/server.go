// Package tasktest is an MCP server that runs tools as tasks, in either design, for tests and for the conformance
// suite. The official Go SDK has no tasks.
package tasktest

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/nexusd/nexusd/internal/mcp"
)

// Server has the tools of tools.go. It must be closed.
type Server struct {
	// Legacy chooses the design of 2025-11-25, in which only the tools that must be tasks can be.
	Legacy bool
	// Log gets a line for each request, with its method.
	Log io.Writer

	running sync.WaitGroup
	mu      sync.Mutex
	tasks   []*task
}

// Close cancels the tasks, and waits for them.
func (s *Server) Close() {
	s.mu.Lock()
	for _, t := range s.tasks {
		t.cancel()
	}
	s.mu.Unlock()
	s.running.Wait()
}

// ServeStdio serves until in ends.
func (s *Server) ServeStdio(in io.Reader, out io.Writer) {
	var handlers sync.WaitGroup
	defer handlers.Wait()
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	var writing sync.Mutex
	send := func(m mcp.Message) {
		writing.Lock()
		defer writing.Unlock()
		fmt.Fprintf(out, "%s\n", m.JSON())
	}
	for lines := bufio.NewScanner(in); lines.Scan(); {
		m, _ := mcp.ParseMessage(slices.Clone(lines.Bytes())) // what is malformed is no request
		if m.IsRequest() {
			handlers.Go(func() { send(s.answer(ctx, m, send)) })
		} else {
			s.receive(m)
		}
	}
}

// ServeHTTP serves Streamable HTTP, without sessions.
func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body) // a part of it is malformed
	m, malformed := mcp.ParseMessage(body)
	switch {
	case r.Method != http.MethodPost:
		w.WriteHeader(http.StatusMethodNotAllowed)
	case malformed != nil:
		w.WriteHeader(http.StatusBadRequest)
	case !m.IsRequest():
		s.receive(m)
		w.WriteHeader(http.StatusAccepted)
	case !s.Legacy && m.Method != "initialize" && !headersMatch(r.Header, m):
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(http.StatusBadRequest)
		refusal := mcp.Message{ID: m.ID, Error: mcp.Errorf(mcp.CodeHeaderMismatch, "A header differs from the body.")}
		fmt.Fprintf(w, "%s", refusal.JSON())
	default:
		w.Header().Set("Content-Type", "text/event-stream")
		send := func(m mcp.Message) {
			fmt.Fprintf(w, "data: %s\n\n", m.JSON())
			_ = http.NewResponseController(w).Flush() // the client may have left
		}
		send(s.answer(r.Context(), m, send))
	}
}

func headersMatch(header http.Header, m mcp.Message) bool {
	param := map[string]string{
		mcp.CallTool: "name", mcp.GetTask: "taskId", mcp.UpdateTask: "taskId", mcp.CancelTask: "taskId",
	}[m.Method]
	return header.Get(mcp.HeaderMethod) == m.Method &&
		(param == "" || mcp.DecodeHeader(header.Get(mcp.HeaderName)) == mcp.AsObject(m.Params).Text(param))
}

// receive takes the answer to a legacy question, which must name its task.
func (s *Server) receive(m mcp.Message) {
	id, key, _ := strings.Cut(mcp.Unquote(m.ID), " ")
	if t := s.find(id); t != nil && m.Error != nil {
		t.answer(key, mcp.Raw(`{"action":"refused"}`))
	} else if t != nil && mcp.AsObject(m.Result).Object("_meta").Object(mcp.MetaRelatedTask).Text("taskId") == id {
		t.answer(key, m.Result)
	}
}

func (s *Server) answer(ctx context.Context, m mcp.Message, send func(mcp.Message)) mcp.Message {
	if s.Log != nil {
		fmt.Fprintln(s.Log, m.Method)
	}
	dispatch := s.modern
	if s.Legacy {
		dispatch = s.legacy
	}
	result, err := dispatch(request{ctx, m.Method, mcp.AsObject(m.Params), send})
	if err != nil {
		return mcp.Message{ID: m.ID, Error: err}
	}
	if !s.Legacy && result["resultType"] == nil {
		result["resultType"] = "complete"
	}
	return mcp.Message{ID: m.ID, Result: mcp.Encode(result)}
}

type object = map[string]any

type request struct {
	ctx    context.Context
	method string
	params mcp.Object
	// send puts a message before the answer.
	send func(mcp.Message)
}

var (
	errUnknownMethod = mcp.Errorf(mcp.CodeMethodNotFound, "There is no such method.")
	errUnknownTool   = mcp.Errorf(mcp.CodeInvalidParams, "There is no such tool.")
	errUnknownTask   = mcp.Errorf(mcp.CodeInvalidParams, "There is no such task.")
	serverInfo       = object{"name": "tasktest", "version": "1"}
)

func (s *Server) listTools() []object {
	var listed []object
	for _, tool := range tools {
		definition := object{"name": tool.name, "description": tool.name, "inputSchema": object{"type": "object"}}
		if s.Legacy && tool.support == required {
			definition["execution"] = object{"taskSupport": "required"}
		}
		listed = append(listed, definition)
	}
	return listed
}
