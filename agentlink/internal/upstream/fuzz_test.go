package upstream

import (
	"bufio"
	"bytes"
	"io"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

var serverMessages = []string{
	`{"jsonrpc":"2.0","id":1,"result":{"content":[]}}`,
	`{"jsonrpc":"2.0","id":1,"error":{"code":-1,"message":"no"}}`,
	`debug {this: 1} {"result":{},"jsonrpc":"2.0","id":2}`,
	`{"id":1,"result":{oops}}`,
	`{"jsonrpc":"2.0","id":"q","method":"elicitation/create","params":{"message":"?"}}`,
	`{"jsonrpc":"2.0","id":7,"method":"ping"}`,
	`{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":"q"}}`,
	`{"jsonrpc":"2.0","method":"notifications/message","params":{"level":"info","data":"x"}}`,
	`{"jsonrpc":"2.0","method":"notifications/progress","params":{"progressToken":2,"progress":1}}`,
	`{"jsonrpc":"2.0","method":"notifications/resources/updated","params":{"uri":"a://b/c"}}`,
	`{"jsonrpc":"2.0","method":"` + mcp.Acknowledged + `","params":{"_meta":{"` + mcp.MetaSubscription + `":1}}}`,
}

// withCalls gives a session request 1 of the credential "a", request 2 of second, and a stream of "b".
// Nothing but its own progress and result may reach "b", whatever the server says.
func withCalls(t *testing.T, second string) (*session, *process) {
	s, p := newBareSession(t)
	notifier := func(credential string) wire.Notify {
		return func(method string, params mcp.Raw) {
			if _, err := mcp.ParseObject(params); err != nil {
				t.Errorf("%s has the params %q", method, params)
			}
			if credential == "b" && method == mcp.LogMessage {
				t.Errorf("another credential got the log message %s", params)
			}
		}
	}
	for i, credential := range []string{"a", second} {
		c := &client{wantsProgress: true, mayAsk: true, notify: notifier(credential), request: int64(i + 1)}
		c.Client = wire.Client{Credential: credential, LogLevel: "debug", Capabilities: mcp.Raw(`{"elicitation":{}}`)}
		c.interaction = &interaction{session: s, client: c, markStale: func() {}}
		s.pending[int64(i+1)] = &pending{outcome: make(chan outcome, 1), client: c}
		s.served.add(credential)
		t.Cleanup(func() {
			if credential == "b" && c.interaction.asked > 0 {
				t.Error("another credential was asked")
			}
		})
	}
	s.watchers = []*watcher{{client: wire.Client{Credential: "b"}, uris: []string{"a://b"}, notify: notifier("b")}}
	return s, p
}

func FuzzStdout(f *testing.F) {
	for _, message := range serverMessages {
		f.Add([]byte(message+"\r\n"+message), uint16(1000))
	}
	f.Add([]byte(strings.Join(serverMessages, "\n")), uint16(1000))
	f.Add([]byte(`{"result":"`+strings.Repeat("x", 1000)+`","id":1}`), uint16(600))
	f.Fuzz(func(t *testing.T, output []byte, limit uint16) {
		for _, second := range []string{"a", "b"} {
			_, p := withCalls(t, second)
			in := bufio.NewReaderSize(bytes.NewReader(output), 64)
			for want := range bytes.Lines(output) {
				line, cut, _ := readLine(in, func() int { return int(limit) })
				if cut != (len(want) > int(limit)) || cut && len(line) > 2*keptEndSize ||
					!cut && !bytes.Equal(line, want) {
					t.Fatalf("%q was read as %q, cut: %v", want, line, cut)
				}
				p.handle(line, cut)
			}
			for answer := p.input.pop(); answer != nil; answer = p.input.pop() {
				_, malformed := mcp.ParseMessage(answer)
				if malformed != nil || bytes.Count(answer, []byte("\n")) != 1 {
					t.Errorf("the server was sent %q", answer)
				}
			}
		}
	})
}

func FuzzEventStream(f *testing.F) {
	for _, message := range serverMessages {
		f.Add([]byte(": comment\r\nid: e1\r\nretry: 5\r\nevent: message\r\ndata: " + message + "\r\n\r\n"))
	}
	f.Add([]byte("data: {\"jsonrpc\":\"2.0\",\ndata:\"id\":1,\"result\":{}}\n\ndata\n\n"))
	f.Fuzz(func(t *testing.T, body []byte) {
		for _, awaited := range []int64{0, 1} {
			s, _ := withCalls(t, "b")
			stream := eventStream{session: s, awaited: awaited, retry: minRestartDelay}
			answered, err := stream.read(io.NopCloser(bytes.NewReader(body)))
			if err == nil && (!answered || s.find(awaited) != nil) {
				t.Error("the stream ended with neither an answer nor an error")
			}
			if stream.retry < minRestartDelay {
				t.Errorf("it would resume after %v", stream.retry)
			}
		}
	})
}
