//go:build linux

package limits

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/scripts/internal/client"
	"github.com/nexusd/nexusd/scripts/internal/script"
	"github.com/nexusd/nexusd/scripts/internal/stack"
)

// argumentsFor returns arguments for one of the plain nodes, for any number. members end with a comma.
func (t *trial) argumentsFor(i int, members string) string {
	return fmt.Sprintf(`{%s"node_id":%q}`, members, t.group.Node(i%t.nodes))
}

// spareArguments are for the one extra node, which takes calls when the others are at their limit.
func (t *trial) spareArguments() string { return fmt.Sprintf(`{"node_id":%q}`, t.group.Node(t.nodes)) }

func (t *trial) post(i int, path, body string, header ...string) client.Result {
	return t.Client(i).Do(t.ctx, http.MethodPost, path, body, header...)
}

func (t *trial) call(i int, tool, arguments string) client.Result {
	return t.Client(i).Call(t.ctx, tool, arguments)
}

// request makes a call of exactly size bytes.
func (t *trial) request(i, size int) client.Result {
	message := client.CallMessage("make", t.argumentsFor(i, `"pad":"%s",`))
	return client.ParseToolResult(t.post(i, "/mcp", padded(message, size)))
}

// result asks for a result of exactly size bytes.
func (t *trial) result(i, size int, readDelay time.Duration) client.Result {
	return t.fetch(i, client.CallMessage("make", t.argumentsFor(i, fmt.Sprintf(`"size":%d,`, size))), size, readDelay)
}

// fetch waits before it reads a response. One that has at least size bytes is OK, and is not kept.
func (t *trial) fetch(i int, message string, size int, readDelay time.Duration) client.Result {
	response, result := t.Client(i).Open(t.ctx, http.MethodPost, "/mcp", message)
	if response == nil {
		return result
	}
	defer response.Body.Close()
	head, err := io.ReadAll(io.LimitReader(response.Body, 4*kib))
	clock.Sleep(t.ctx, readDelay) // the read reports it
	rest, restErr := io.Copy(io.Discard, response.Body)
	if err := cmp.Or(err, restErr); err != nil {
		return client.ConnError(err)
	}
	if len(head)+int(rest) >= size {
		return result
	}
	result = client.ParseToolResult(client.Result{Code: client.OK, Text: string(head)})
	if result.Code == client.OK {
		result.Code = "too short"
	}
	return result
}

func batch(count int, message string) string {
	return "[" + strings.Repeat(message+",", count-1) + message + "]"
}

// whileHeld keeps count calls running, in turn on each plain node, while meanwhile runs.
func (t *trial) whileHeld(count int, meanwhile func()) {
	var calls sync.WaitGroup
	defer calls.Wait()
	calls.Go(func() {
		t.expectAll(fmt.Sprint(count, " held calls"), concurrently(count, func(i int) client.Result {
			return t.call(i, "hold", t.argumentsFor(i, ""))
		}), client.OK)
	})
	t.fail(t.Env.Await(t.ctx, "the calls to start", time.Minute, func() error {
		if held := t.call(0, "held", t.spareArguments()); held.Text != fmt.Sprint(count) {
			return fmt.Errorf("so many have: %v", held)
		}
		return nil
	}))
	meanwhile()
	t.fail(t.call(0, "release", t.spareArguments()).Err())
}

// stallDownloads begins count downloads in turn on each plain node, and reads none until meanwhile has run.
func (t *trial) stallDownloads(count int, meanwhile func()) []client.Result {
	files := sequentially(t.nodes, func(i int) client.Result {
		return t.Client(0).Publish(t.ctx, "publish", t.argumentsFor(i, ""))
	})
	var begun, ended sync.WaitGroup
	results := make([]client.Result, count)
	resume := make(chan struct{})
	for i := range count {
		begun.Add(1)
		ended.Go(func() {
			var response *http.Response
			results[i] = files[i%len(files)]
			if results[i].Code == client.OK {
				// Over HTTP/1.1 the kernel's buffers would take the whole file.
				response, results[i] = t.Client(1).Open(t.ctx, http.MethodGet, results[i].Text, "")
			}
			begun.Done()
			if response == nil {
				return
			}
			defer response.Body.Close()
			<-resume
			if size, err := io.Copy(io.Discard, response.Body); err != nil || size != fileSize {
				results[i] = client.Result{Code: "cut off", Text: fmt.Sprint(size, " bytes: ", err)}
			}
		})
	}
	begun.Wait()
	meanwhile()
	close(resume)
	ended.Wait()
	return results
}

// prose is size bytes of words.
func prose(size int) string {
	var text strings.Builder
	for i := 0; text.Len() < size; i++ {
		fmt.Fprint(&text, "word", i%5000, " ")
	}
	return text.String()[:size-1] + "."
}

func documentPath(i int) string { return fmt.Sprintf("recall/docs/limit-%d.md", i) }

// writeDocument brings front matter, so that none is added and the document has exactly size bytes.
func (t *trial) writeDocument(i, size int) client.Result {
	const head = "---\ntitle: A limit\n---\n"
	content := head + prose(size-len(head)-1) + "\n"
	const form = `{"target":"markdown","action":"create","confirmed":true,"path":%q,"content":%q}`
	return t.call(i, "recall_write", fmt.Sprintf(form, documentPath(i), content))
}

func (t *trial) writeNote(i, size int) client.Result {
	return t.call(i, "private_note_manage",
		fmt.Sprintf(`{"action":"write","confirmed":true,"path":"limit-%d.md","content":%q}`, i, prose(size)))
}

func (t *trial) signInWrongly(i int) client.Result {
	form := url.Values{"user": {"admin"}, "password": {"not the password"}}
	return t.post(i, "/console/sign-in", form.Encode(), "Content-Type", "application/x-www-form-urlencoded")
}

const (
	nodeGroupRole = "limit-nodes"
	// The node groups. Each catalog node has different tools.
	plainNodes   = "plain"
	catalogNodes = "catalogue"

	fileSize = 512 * kib
)

// Roles returns the helper process that runs the nodes.
func Roles() script.Roles {
	return script.Roles{nodeGroupRole: func(args []string) error {
		return stack.RunNodeGroup(args[0], (&toolState{released: make(chan struct{})}).tools)
	}}
}

// toolState is what the nodes of one process share.
type toolState struct {
	held     atomic.Int32
	released chan struct{}
	// results are by size, so that the nodes need little memory themselves.
	results sync.Map
}

func (s *toolState) tools(node string) []agentlink.Tool {
	if rest, ok := strings.CutPrefix(node, catalogNodes+"-"); ok {
		return catalog(rest)
	}
	return []agentlink.Tool{
		{Name: "make", Handler: s.make},
		{Name: "hold", Handler: func(ctx context.Context, _ *agentlink.Call) (json.RawMessage, error) {
			s.held.Add(1)
			select {
			case <-s.released:
			case <-ctx.Done():
			}
			return agentlink.Text("released"), nil
		}},
		{Name: "held", Handler: func(context.Context, *agentlink.Call) (json.RawMessage, error) {
			return agentlink.Text(fmt.Sprint(s.held.Load())), nil
		}},
		{Name: "release", Handler: func(context.Context, *agentlink.Call) (json.RawMessage, error) {
			close(s.released)
			return agentlink.Text("done"), nil
		}},
		{Name: "publish", Handler: func(ctx context.Context, call *agentlink.Call) (json.RawMessage, error) {
			return call.Publish(ctx, "file", bytes.NewReader(make([]byte, fileSize)), 0)
		}},
	}
}

// make answers with a result of the size or depth that its first argument names.
func (s *toolState) make(_ context.Context, call *agentlink.Call) (json.RawMessage, error) {
	const head = `{"content":[{"type":"text","text":"made"}],"more":`
	var size, depth int
	first := string(call.Arguments[:min(len(call.Arguments), 30)])
	if _, err := fmt.Sscanf(first, `{"depth":%d`, &depth); err == nil {
		return json.RawMessage(head + nested(depth-1) + "}"), nil
	}
	_, _ = fmt.Sscanf(first, `{"size":%d`, &size) // without one, the result is small
	result, _ := s.results.LoadOrStore(size, sync.OnceValue(func() json.RawMessage {
		return json.RawMessage(padded(head+`"%s"}`, size))
	}))
	return result.(func() json.RawMessage)(), nil
}

func nested(levels int) string { return strings.Repeat("[", levels) + strings.Repeat("]", levels) }

// padded fills the %s of a form until it has size bytes.
func padded(form string, size int) string {
	return strings.Replace(form, "%s", strings.Repeat("x", max(size-len(form)+2, 0)), 1)
}

// catalog returns the tools of one node. Those whose names begin with "over" are past a limit.
func catalog(number string) (tools []agentlink.Tool) {
	add := func(name, schema string) {
		tools = append(tools, agentlink.Tool{Name: name, InputSchema: json.RawMessage(schema),
			Handler: func(context.Context, *agentlink.Call) (json.RawMessage, error) {
				return agentlink.Text("called"), nil
			}})
	}
	const (
		plain    = `{"type":"object"}`
		large    = `{"type":"object","description":"%s"}`
		deep     = `{"type":"object","examples":%s}`
		envelope = 100 // what a definition has besides its schema, at most
	)
	switch number {
	case "0":
		for i := range maxTools {
			add(fmt.Sprint("many", i+1), plain)
		}
		add("over_count", plain)
	case "1":
		add("large", padded(large, maxDefinition-envelope))
		add("over_size", padded(large, maxDefinition))
		add("deep", fmt.Sprintf(deep, nested(maxDefinitionDepth-2)))
		add("over_depth", fmt.Sprintf(deep, nested(maxDefinitionDepth-1)))
	case "2":
		for i := range maxManifest / maxDefinition {
			add(fmt.Sprint("bulk", i+1), padded(large, maxDefinition-envelope))
		}
	case "3":
		for i := range maxManifest/maxDefinition + 1 {
			add(fmt.Sprint("over_bulk", i+1), padded(large, maxDefinition-envelope))
		}
	}
	return tools
}
