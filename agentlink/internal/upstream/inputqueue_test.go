package upstream

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// newBareSession has no server, and so has made no handshake.
func newBareSession(t *testing.T) (*session, *process) {
	s := &session{
		opts:    Options{MaxResult: func() int64 { return 1 << 20 }, Changed: func() {}},
		version: mcp.LatestLegacy, pending: map[int64]*pending{}, parked: map[string]*parked{},
	}
	s.ctx, s.end = context.WithCancelCause(t.Context())
	p := &process{session: s, input: inputQueue{filled: make(chan struct{}, 1)}}
	s.transport = p
	return s, p
}

func TestALineWaitsOnlyForTheOneThatIsBeingWritten(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, p := newBareSession(t)
		serverEnd, ourEnd := io.Pipe()
		p.stdin = ourEnd
		// The process ends with the test, or the writer could block on the cancellations that this causes.
		p.exited = make(chan struct{})
		defer close(p.exited)
		defer serverEnd.Close()
		go p.write()
		call := func(ctx context.Context, credential string, size int) {
			request := wire.Call{Tool: credential, Arguments: mcp.Quote(strings.Repeat("x", size))}
			request.Credential = credential
			go func() { _, _ = s.relay(ctx, request, nil) }() // the server never answers
			synctest.Wait()
		}
		for range 300 {
			call(t.Context(), "greedy", 40_000)
		}
		impatient, cancel := context.WithCancel(t.Context())
		call(impatient, "impatient", 1)
		call(t.Context(), "other", 1)
		cancel()
		synctest.Wait()

		var received []string
		for in := bufio.NewScanner(serverEnd); len(received) < 301 && in.Scan(); {
			message, _ := mcp.ParseMessage(in.Bytes())
			received = append(received, mcp.AsObject(message.Params).Text("name"))
		}
		if at := slices.Index(received, "other"); at < 0 || at > 2 {
			t.Errorf("the other credential's call is line %d", at)
		}
		if slices.ContainsFunc(received, func(name string) bool { return name != "greedy" && name != "other" }) {
			t.Error("the server received a call that was cancelled while it waited")
		}
	})
}

func TestTheInputQueueKeepsEachCredentialsOrderAndIsBounded(t *testing.T) {
	random, q := rand.New(rand.NewPCG(1, 1)), &inputQueue{}
	waiting := map[string][]string{}
	for i := range 20_000 {
		credential := fmt.Sprint(random.IntN(4))
		id, own := fmt.Sprint(credential, "-", i), waiting[credential]
		switch step := random.IntN(5); {
		case step < 2 && q.push(credential, queuedLine{mcp.Raw(id), []byte(id)}) == nil:
			waiting[credential] = append(own, id)
		case step == 2 && len(own) > 0:
			at := random.IntN(len(own))
			if !q.remove(credential, mcp.Raw(own[at])) || q.remove(credential, mcp.Raw(own[at])) {
				t.Fatalf("%s was not removed exactly once", own[at])
			}
			waiting[credential] = slices.Delete(own, at, at+1)
		case step > 2 && q.usage.Total() > 0:
			line := string(q.pop())
			if want := waiting[line[:1]][0]; line != want {
				t.Fatalf("%s came before %s", line, want)
			}
			waiting[line[:1]] = waiting[line[:1]][1:]
		}
	}
	for q.push("greedy", queuedLine{}) == nil {
		if q.usage.Held("greedy") > maxQueuedLines {
			t.Fatal("there is no bound")
		}
	}
	if err := q.push("other", queuedLine{}); err != nil {
		t.Error(err)
	}
}
