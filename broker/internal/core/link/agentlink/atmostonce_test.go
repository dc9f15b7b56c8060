package agentlink

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	node "github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// faultySession is a node's connection as the broker sees it, and also its calls stream.
type faultySession struct {
	wire.Session
	stream io.ReadWriter

	mu      sync.Mutex
	changed *sync.Cond
	unread  bytes.Buffer // from the node
	// delayed keeps the node's bytes, and its end, from the broker. lossy drops the broker's bytes.
	delayed, lossy          bool
	nodeEnded, brokerClosed bool
}

func (s *faultySession) update(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
	s.changed.Broadcast()
}

// receive buffers what the node sends, until it ends.
func (s *faultySession) receive() {
	defer s.update(func() { s.nodeEnded = true })
	for buffer := make([]byte, 32<<10); ; {
		n, err := s.stream.Read(buffer)
		if err != nil {
			return
		}
		s.update(func() { s.unread.Write(buffer[:n]) })
	}
}

func (s *faultySession) Read(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for !s.brokerClosed && (s.delayed || s.unread.Len() == 0 && !s.nodeEnded) {
		s.changed.Wait()
	}
	return s.unread.Read(p)
}

func (s *faultySession) Write(p []byte) (int, error) {
	s.mu.Lock()
	lossy := s.lossy
	s.mu.Unlock()
	if !lossy {
		_, _ = s.stream.Write(p) // the broker learns of the end when it reads
	}
	return len(p), nil
}

func (s *faultySession) Accept(context.Context) (io.ReadWriteCloser, error) { return s, nil }

func (s *faultySession) Close() error {
	s.update(func() { s.brokerClosed = true })
	return s.Session.Close()
}

// cut ends the connection for the node. The broker learns of it once it has read all that is not delayed.
func (s *faultySession) cut() { _ = s.Session.Close() }

// network puts a faultySession on each of the node's connections.
type network struct {
	delayNext, loseNext atomic.Bool
	opened              chan *faultySession
	receivers           sync.WaitGroup
}

func (n *network) serve(h Handler, w http.ResponseWriter, r *http.Request) {
	session, err := wire.AcceptWebSocket(w, r)
	if err != nil {
		return
	}
	stream, err := session.Accept(context.Background())
	if err != nil {
		return
	}
	s := &faultySession{
		Session: session, stream: stream, delayed: n.delayNext.Swap(false), lossy: n.loseNext.Swap(false),
	}
	s.changed = sync.NewCond(&s.mu)
	n.receivers.Go(s.receive)
	c, err := h.admit(web.Bearer(r))
	if err != nil || !h.Hub.Workers.Go(func() { h.serveSession(c, s) }) {
		s.cut()
		return
	}
	n.opened <- s
}

// trackedCall is one call, and what became of it at both ends.
type trackedCall struct {
	arguments mcp.Raw
	release   func() // lets the handler return
	released  context.Context
	runs      atomic.Int32
	result    mcp.Raw
	err       error
}

// scenario drives a real broker and a real node through random faults.
type scenario struct {
	*testBroker
	random   *rand.Rand
	network  network
	sessions []*faultySession // the last is the node's current one
	calls    sync.Map         // *trackedCall by number
	count    int
	callers  sync.WaitGroup

	cancelNode, waitForNode func()
}

func (s *scenario) handle(ctx context.Context, call *node.Call) (json.RawMessage, error) {
	var arguments struct{ Number int }
	must.Do(json.Unmarshal(call.Arguments, &arguments))
	c := s.call(arguments.Number)
	c.runs.Add(1)
	select {
	case <-c.released.Done():
		return call.Arguments, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (s *scenario) call(number int) *trackedCall {
	c, _ := s.calls.Load(number)
	return c.(*trackedCall)
}

func (s *scenario) startCall() {
	padding := strings.Repeat("x", []int{0, 0, 100 << 10}[s.random.IntN(3)]) // a large call and result go in pieces
	c := &trackedCall{arguments: mcp.Encode(map[string]any{"number": s.count, "padding": padding})}
	c.released, c.release = context.WithCancel(context.Background())
	if s.random.IntN(2) == 0 {
		c.release()
	}
	s.calls.Store(s.count, c)
	s.count++
	p := s.peer()
	s.callers.Go(func() {
		ctx, cancel := context.WithTimeout(context.Background(), hangTimeout)
		defer cancel()
		c.result, c.err = p.Call(ctx, toolCall(c.arguments), fleet.Caller{})
	})
}

func (s *scenario) latest() *faultySession { return s.sessions[len(s.sessions)-1] }

// awaitHello waits for the node's next connection, and for its first bytes if they are delayed.
func (s *scenario) awaitHello() {
	select {
	case session := <-s.network.opened:
		s.sessions = append(s.sessions, session)
		eventually(s.t, "a hello", func() (arrived bool) {
			session.update(func() { arrived = !session.delayed || session.unread.Len() > 0 || session.nodeEnded })
			return arrived
		})
	case <-time.After(hangTimeout):
		s.t.Fatal("the node did not dial")
	}
}

func (s *scenario) cut() {
	for len(s.network.opened) > 0 { // the node has redialled by itself
		s.awaitHello()
	}
	s.latest().cut()
	s.awaitHello()
}

func (s *scenario) delayHello() {
	s.network.delayNext.Store(true)
	s.cut()
	s.cut()
}

func (s *scenario) deliver(session *faultySession) {
	session.update(func() { session.delayed = false })
}

func (s *scenario) startNewNode() {
	s.cancelNode, s.waitForNode = s.startNode(wire.TransportTCP, s.handle)
	s.awaitHello()
}

// crashNode stops the node without a goodbye.
func (s *scenario) crashNode() {
	session := s.latest()
	session.update(func() { session.delayed = true })
	s.cancelNode()
	session.cut()
	s.waitForNode()
	session.update(func() { session.unread.Reset() })
	s.deliver(session)
	s.startNewNode()
}

func (s *scenario) crashBroker() {
	session := s.latest()
	session.update(func() { session.lossy = true })
	for _, session := range s.sessions {
		_ = session.Close() // it may be closed already
	}
	// If the first welcome is lost, the node still holds ids that the new broker gives to other calls.
	s.network.loseNext.Store(true)
	s.restart()
	s.awaitHello()
	for range 4 {
		s.startCall()
	}
}

func (s *scenario) step(restarts bool) {
	session := s.latest()
	switch n := s.random.IntN(100); {
	case n < 40:
		s.startCall()
	case n < 50 && s.count > 0:
		s.call(s.random.IntN(s.count)).release()
	case n < 58:
		session.update(func() { session.delayed = true })
	case n < 66:
		session.update(func() { session.lossy = true })
	case n < 80:
		s.deliver(s.sessions[s.random.IntN(len(s.sessions))])
	case n < 91:
		s.cut()
	case n < 94:
		s.delayHello()
	case n < 97 && restarts:
		s.crashNode()
	case restarts:
		s.crashBroker()
	}
	time.Sleep(time.Duration(s.random.IntN(3)) * time.Millisecond) // so that frames are caught at any stage
}

// heal ends all faults, and waits for every caller.
func (s *scenario) heal() {
	s.network.delayNext.Store(false)
	s.network.loseNext.Store(false)
	s.cut()
	for _, session := range slices.Backward(s.sessions) {
		s.deliver(session)
	}
	for number := range s.count {
		s.call(number).release()
	}
	s.callers.Wait()
	s.cancelNode()
	s.waitForNode()
}

func (s *scenario) check(restarts bool) {
	for number := range s.count {
		c := s.call(number)
		var correct bool
		switch runs := c.runs.Load(); {
		case c.err == nil:
			correct = runs == 1 && bytes.Equal(c.result, c.arguments)
		case fault.Is(c.err, fault.OutcomeUnknown):
			correct = restarts && runs <= 1
		case fault.Is(c.err, fault.NodeOffline):
			correct = restarts && runs == 0
		}
		if !correct {
			s.t.Errorf("call %d ran %d times, and got %.60s, %v", number, c.runs.Load(), c.result, c.err)
		}
	}
}

// The seed fixes the faults and their order, but not where in a frame's way each one strikes.
// Without restarts every call must succeed. With them a call may fail, with an error that is true.
func TestNoCallRunsTwiceAndNoneIsLostSilently(t *testing.T) {
	var seeds sync.WaitGroup // not t.Parallel: they mostly wait for the node's redial pause
	defer seeds.Wait()
	for seed := range uint64(12) {
		seeds.Go(func() {
			t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
				const steps = 80
				restarts := seed%2 == 1
				s := &scenario{random: rand.New(rand.NewPCG(seed, 0))}
				s.network.opened = make(chan *faultySession, 10*steps)
				t.Cleanup(s.network.receivers.Wait)
				s.testBroker = newTestBroker(t, s.network.serve)
				s.startNewNode()
				s.awaitLink()
				for range steps {
					s.step(restarts)
				}
				s.heal()
				s.check(restarts)
			})
		})
	}
}
