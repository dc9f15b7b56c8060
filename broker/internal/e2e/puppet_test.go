package e2e

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/nexusd/nexusd/agentlink"
)

// playPuppet joins its stdio to the test, which speaks for it.
func playPuppet() {
	conn := value(net.Dial("tcp", os.Getenv("STRINGS")))
	go func() {
		_, _ = io.Copy(conn, os.Stdin)
		os.Exit(0)
	}()
	_, _ = io.Copy(os.Stdout, conn)
}

// puppet is a legacy stdio server "s" with the tool "t". It greets and lists by itself, and leaves the rest to the
// test.
type puppet struct {
	t      *testing.T
	config agentlink.Config
	heard  chan heard
	awake  chan struct{} // it reads nothing until this is closed
	conn   atomic.Pointer[net.Conn]
}

type heard struct {
	ID           json.RawMessage
	Method, line string
}

func newPuppet(t *testing.T) *puppet {
	listener := value(net.Listen("tcp", "127.0.0.1:0"))
	p := &puppet{
		t: t, config: attaching(child("s", "puppet", "STRINGS", listener.Addr().String())),
		heard: make(chan heard, 100), awake: make(chan struct{}),
	}
	var serving sync.WaitGroup
	serving.Go(func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			p.serve(conn)
		}
	})
	t.Cleanup(func() {
		_ = listener.Close()
		serving.Wait()
	})
	return p
}

func (p *puppet) serve(conn net.Conn) {
	defer conn.Close()
	p.conn.Store(&conn)
	select {
	case <-p.awake:
	case <-p.t.Context().Done():
	}
	for in := bufio.NewScanner(conn); in.Scan(); {
		switch m := decode[heard](in.Text()); m.Method {
		case "server/discover":
			p.say(`"id":%s,"error":{"code":-32601,"message":"no"}`, m.ID)
		case "initialize":
			p.answer(m, `{"protocolVersion":"`+legacyEra+
				`","capabilities":{"tools":{},"logging":{},"prompts":{},"completions":{}}}`)
		case "tools/list":
			p.answer(m, `{"tools":[`+definition("t")+`]}`)
		case "logging/setLevel":
			p.answer(m, "{}")
			fallthrough
		default:
			m.line = in.Text()
			p.heard <- m
		}
	}
}

func (p *puppet) attach(w *world) {
	close(p.awake)
	w.newNode("n", p.config)
	w.awaitNames("agentdock_context t")
}

func (p *puppet) say(members string, values ...any) {
	_, _ = fmt.Fprintf(*p.conn.Load(), `{"jsonrpc":"2.0",`+members+"}\n", values...)
}

func (p *puppet) answer(request heard, result string) {
	p.say(`"id":%s,"result":%s`, request.ID, result)
}

func (p *puppet) finish(call heard, text string) {
	p.answer(call, `{"content":[{"type":"text","text":"`+text+`"}]}`)
}

func (p *puppet) ask(text string) {
	p.say(`"id":%q,"method":"elicitation/create","params":{"message":%[1]q}`, text)
}

func (p *puppet) log(text string) {
	p.say(`"method":"notifications/message","params":{"level":"error","data":%q}`, text)
}

// next skips to a message with this method, or to an answer if that is empty.
func (p *puppet) next(method string) heard {
	p.t.Helper()
	for {
		if m := receive(p.t, p.heard); m.Method == method {
			return m
		}
	}
}

// settle returns when agentlink has read all that was said.
func (p *puppet) settle() {
	p.t.Helper()
	p.say(`"id":"ping","method":"ping"`)
	contains(p.t, p.next("").line, `"ping"`)
}
