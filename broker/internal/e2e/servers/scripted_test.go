package servers

import (
	"bufio"
	"encoding/json"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// scriptedServer is a legacy stdio server "s" with the tool "t". It initializes and lists by itself, and leaves the
// rest to the test.
type scriptedServer struct {
	t        *testing.T
	config   agentlink.Config
	received chan message
	ready    chan struct{} // it reads nothing until this is closed
	conn     atomic.Pointer[net.Conn]
}

type message struct {
	ID           json.RawMessage
	Method, line string
}

func newScriptedServer(t *testing.T) *scriptedServer {
	listener := must.Get(net.Listen("tcp", "127.0.0.1:0"))
	s := &scriptedServer{
		t: t, config: testbed.WithServers(mock.StdioServer("s", "scripted", "TEST_ADDRESS", listener.Addr().String())),
		received: make(chan message, 100), ready: make(chan struct{}),
	}
	var serving sync.WaitGroup
	serving.Go(func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			s.serve(conn)
		}
	})
	t.Cleanup(func() {
		_ = listener.Close()
		serving.Wait()
	})
	return s
}

func (s *scriptedServer) serve(conn net.Conn) {
	defer conn.Close()
	s.conn.Store(&conn)
	select {
	case <-s.ready:
	case <-s.t.Context().Done():
	}
	for in := bufio.NewScanner(conn); in.Scan(); {
		switch m := must.Decode[message](in.Text()); m.Method {
		case "server/discover":
			s.send(`"id":%s,"error":{"code":-32601,"message":"no"}`, m.ID)
		case "initialize":
			s.answer(m, `{"protocolVersion":"`+mock.LegacyRevision+
				`","capabilities":{"tools":{},"logging":{},"prompts":{},"completions":{}}}`)
		case "ping":
			s.answer(m, "{}")
		case "tools/list":
			s.answer(m, `{"tools":[`+mock.Definition("t")+`]}`)
		case "logging/setLevel":
			s.answer(m, "{}")
			fallthrough
		default:
			m.line = in.Text()
			s.received <- m
		}
	}
}

func (s *scriptedServer) attach(b *testbed.Broker) {
	close(s.ready)
	b.NewNode("n", s.config)
	b.AwaitTools("agentdock_context t")
}

func (s *scriptedServer) send(members string, values ...any) {
	_, _ = fmt.Fprintf(*s.conn.Load(), `{"jsonrpc":"2.0",`+members+"}\n", values...)
}

func (s *scriptedServer) answer(request message, result string) {
	s.send(`"id":%s,"result":%s`, request.ID, result)
}

func (s *scriptedServer) finish(call message, text string) {
	s.answer(call, `{"content":[{"type":"text","text":"`+text+`"}]}`)
}

func (s *scriptedServer) ask(text string) {
	s.send(`"id":%q,"method":"elicitation/create","params":{"message":%[1]q}`, text)
}

func (s *scriptedServer) log(text string) {
	s.send(`"method":"notifications/message","params":{"level":"error","data":%q}`, text)
}

// next skips to a message with this method, or to an answer if that is empty.
func (s *scriptedServer) next(method string) message {
	s.t.Helper()
	for {
		if m := check.Receive(s.t, s.received); m.Method == method {
			return m
		}
	}
}

// sync returns when agentlink has read all that was said.
func (s *scriptedServer) sync() {
	s.t.Helper()
	s.send(`"id":"ping","method":"ping"`)
	check.Contains(s.t, s.next("").line, `"ping"`)
}
