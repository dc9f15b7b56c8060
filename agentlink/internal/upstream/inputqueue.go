package upstream

import (
	"bytes"
	"slices"
	"sync"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fair"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// maxQueuedLines is above the calls that a credential can have in flight. Those bound the bytes too,
// since a call takes its line back when it ends.
const maxQueuedLines = 2 * wire.MaxCalls

var errInputFull = fault.New(fault.NodeBusy,
	"The MCP server is not reading its input. The call did not run; try again later.")

// inputQueue holds the lines that wait for a process's stdin. Credentials take
// turns, so a line waits for at most one of each other credential's.
type inputQueue struct {
	filled chan struct{}

	mu    sync.Mutex
	turns []senderQueue // none is empty
	usage fair.Usage
}

type senderQueue struct {
	credential string
	lines      []queuedLine
}

type queuedLine struct {
	request mcp.Raw // its id, if it is one
	text    []byte
}

func (q *inputQueue) turnOf(credential string) int {
	return slices.IndexFunc(q.turns, func(s senderQueue) bool { return s.credential == credential })
}

func (q *inputQueue) push(credential string, line queuedLine) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if !q.usage.Take(maxQueuedLines, credential, 1) {
		return errInputFull
	}
	if i := q.turnOf(credential); i >= 0 {
		q.turns[i].lines = append(q.turns[i].lines, line)
	} else {
		q.turns = append(q.turns, senderQueue{credential, []queuedLine{line}})
	}
	clock.Wake(q.filled)
	return nil
}

// pop returns the next line, or nil.
func (q *inputQueue) pop() []byte {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.turns) == 0 {
		return nil
	}
	sender := q.turns[0]
	text := sender.lines[0].text
	sender.lines[0] = queuedLine{} // lets its text be collected
	sender.lines = sender.lines[1:]
	q.turns = slices.Delete(q.turns, 0, 1)
	if len(sender.lines) > 0 {
		q.turns = append(q.turns, sender)
	}
	q.usage.Release(sender.credential, 1)
	return text
}

// remove reports whether the request was still waiting.
func (q *inputQueue) remove(credential string, request mcp.Raw) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	i := q.turnOf(credential)
	if i < 0 {
		return false
	}
	sender := &q.turns[i]
	at := slices.IndexFunc(sender.lines, func(line queuedLine) bool { return bytes.Equal(line.request, request) })
	if at < 0 {
		return false
	}
	sender.lines = slices.Delete(sender.lines, at, at+1)
	if len(sender.lines) == 0 {
		q.turns = slices.Delete(q.turns, i, i+1)
	}
	q.usage.Release(credential, 1)
	return true
}
