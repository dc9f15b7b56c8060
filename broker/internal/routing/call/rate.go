package call

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/mcp"
)

// maxDueAnswers is how many of one credential's questions can be answered free of charge. The oldest make room.
const maxDueAnswers = 256

// limit counts the call against its credential's rate limits, unless it is free or has been counted. It comes before
// track, so that a refused call is never stored.
func (p *Pipeline) limit(c *state) error {
	if !c.caller.HasRates() || !c.counts() {
		return nil
	}
	if _, builtin := c.target.(Builtin); builtin && (c.Tool == toolset.CallTool || c.Tool == toolset.CopyTool) {
		if c.Job.WantsTask() { // track stores a task before its rows are known
			return c.caller.CheckRoom()
		}
		return nil // these count their rows, all at once, when they know them
	}
	if c.Questions.State != nil || c.Questions.Responses != nil {
		if c.answers = p.takeDueAnswer(c); c.answers > 0 {
			return nil
		}
	}
	return c.caller.Charge(1)
}

// counts reports whether the call is new work.
func (c *state) counts() bool {
	if c.work != nil || c.parent != nil { // its job was counted when it began, perhaps by an earlier process
		return false
	}
	switch c.target.(type) {
	case Builtin:
		return c.Tool != toolset.ResultTool
	case fixedTarget:
		return false
	}
	return !mcp.IsList(c.Method) // clients list when they connect, and would take a refusal for a broken server
}

// expectAnswer makes the call free that continues c, whose result is a question with this state. A state can be sent
// many times, and a server can ask for ever, so it is free once, and for so many rounds as a legacy client gets.
func (p *Pipeline) expectAnswer(c *state, sealed mcp.Raw) {
	if c.caller.HasRates() && c.answers+1 < maxRounds {
		p.dueAnswers.add(c.caller.ID, dueAnswer{answerKey(c, sealed), c.answers + 1, time.Now().Add(p.StateTTL)})
	}
}

func answerKey(c *state, sealed mcp.Raw) [sha256.Size]byte {
	return sha256.Sum256(fmt.Appendf(nil, "%q %q %q %q", c.record.NodeID, c.Method, c.Tool, mcp.Unquote(sealed)))
}

// dueAnswer is a question that a client has yet to answer.
type dueAnswer struct {
	key     [sha256.Size]byte
	round   int
	expires time.Time
}

func (a dueAnswer) expired() bool { return time.Now().After(a.expires) }

// dueAnswers has those of the credentials that have rate limits, oldest first.
type dueAnswers struct {
	mu       sync.Mutex
	byCaller map[string][]dueAnswer
}

func (d *dueAnswers) add(caller string, answer dueAnswer) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for id, due := range d.byCaller {
		if len(due) == 0 || due[len(due)-1].expired() {
			delete(d.byCaller, id)
		}
	}
	due := d.byCaller[caller]
	if len(due) == maxDueAnswers {
		due = slices.Delete(due, 0, 1)
	}
	d.byCaller[caller] = append(due, answer)
}

// take returns the round of the question with this key, or zero if none is open.
func (d *dueAnswers) take(caller string, key [sha256.Size]byte) (round int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	due := d.byCaller[caller]
	if i := slices.IndexFunc(due, func(a dueAnswer) bool { return a.key == key && !a.expired() }); i >= 0 {
		round = due[i].round
		d.byCaller[caller] = slices.Delete(due, i, i+1)
	}
	return round
}
