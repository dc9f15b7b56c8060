package job

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strconv"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	// maxEventBytes of a job's latest notifications are kept for a client that resumes, and always the last.
	maxEventBytes = 32 << 10
	eventOverhead = 64
	maxKey        = 128
)

// Event is a message for a job's client: a notification, a question, or the end of a question that got no answer.
type Event struct {
	// Number rises with each event of a job, also across restarts.
	Number int64
	Method string
	Params mcp.Raw `json:",omitempty"`
	// Question is the key that Answer takes. With the Method mcp.Cancelled, the question is taken back.
	Question string
}

func (e Event) size() int { return eventOverhead + len(e.Params) }

// Listener is the first response to a job's client. Its methods may be called at the same time.
type Listener interface {
	Send(Event)
	// Recorded says that the job is stored.
	Recorded()
}

// events is what a job has for its client. None of it is stored.
type events struct {
	last      int64
	recent    []Event
	bytes     int
	questions []*question
}

type question struct {
	Event
	answer chan mcp.Message
}

// number needs table.mu.
func (e *events) number() int64 {
	e.last = max(e.last+1, time.Now().UnixMicro())
	return e.last
}

// Notify implements wire.Notify for the row's call.
func (r *Row) Notify(method string, params mcp.Raw) {
	j := r.job
	switch method {
	case wire.TaskStarted:
		unlock := j.lock()
		takesTask := j.Client.Tasks == TaskIfLong && !j.isFleet()
		unlock()
		if takesTask {
			_ = j.recordRunning() // over its quota, the call is answered plainly
		}
	case mcp.Progress:
		progress := parseProgress(params)
		unlock := j.lock()
		r.progress, j.updated = progress, time.Now()
		unlock()
		fallthrough
	case mcp.LogMessage:
		if r == &j.first || j.isSingle() { // a fleet call's client hears only how many rows have ended
			j.post(Event{Method: method, Params: params})
		}
	}
}

func (j *Job) isSingle() bool {
	defer j.lock()()
	return j.Call.Single
}

// post sends a notification to the client, and keeps it for one that can resume.
func (j *Job) post(event Event) {
	unlock := j.lock()
	e := &j.events
	event.Number = e.number()
	if j.Client.RequestID != nil {
		e.recent = append(e.recent, event)
		for e.bytes += event.size(); e.bytes > maxEventBytes && len(e.recent) > 1; {
			e.bytes -= e.recent[0].size()
			e.recent[0] = Event{}
			e.recent = e.recent[1:]
		}
	}
	listener := j.Client.Listener
	unlock()
	j.announce(listener, event)
}

func (j *Job) announce(listener Listener, event Event) {
	j.changed.Broadcast()
	if listener != nil {
		listener.Send(event)
	}
}

var errUnanswered = mcp.Errorf(mcp.CodeInternal, "The client has left, or did not answer in time.")

// Ask puts a server's question to the job's client, and waits for the answer. name is the server's own for it.
// connection is that of the first response, or nil.
func (r *Row) Ask(ctx, connection context.Context, name, method string, params mcp.Raw) (mcp.Raw, *mcp.Error) {
	j := r.job
	asked := Event{Method: method, Params: params, Question: catalog.Clip(name, maxKey)}
	q := &question{asked, make(chan mcp.Message, 1)}
	unlock := j.lock()
	if j.table.add(j) != nil {
		unlock()
		return nil, mcp.Errorf(mcp.CodeInternal, "The client has too many long calls to be asked.")
	}
	if r.Rounds > 1 { // a key is never used twice, and is the same after a restart
		q.Question += "." + strconv.Itoa(r.Rounds)
	}
	q.Number, j.updated = j.events.number(), time.Now()
	j.events.questions = append(j.events.questions, q)
	listener := j.Client.Listener
	unlock()
	j.announce(listener, q.Event)

	if answer, answered := j.awaitAnswer(ctx, connection, q); answered {
		if answer.Error == nil && mcp.Kind(answer.Result) != '{' {
			answer.Error = mcp.Errorf(mcp.CodeInternal, "The client's answer is not an object.")
		}
		return answer.Result, answer.Error
	}
	j.takeQuestion(func(other *question) bool { return other == q })
	if !errors.Is(context.Cause(ctx), errStopping) { // the next process asks again, under the same key
		j.post(Event{Method: mcp.Cancelled, Question: q.Question})
	}
	return nil, errUnanswered
}

func (j *Job) awaitAnswer(ctx, connection context.Context, q *question) (_ mcp.Message, answered bool) {
	timeout := time.After(wire.QuestionTimeout)
	var broken <-chan struct{}
	var check <-chan time.Time
	if connection != nil {
		broken = connection.Done()
	} else {
		check = time.After(j.table.opts.ResumeWithin)
	}
	for {
		select {
		case answer := <-q.answer:
			return answer, true
		case <-broken:
			broken = nil
		case <-check:
			unlock := j.lock()
			present := j.Kind == Task || j.followers.Load() > 0
			unlock()
			if !present {
				return mcp.Message{}, false
			}
		case <-j.table.linked.Done():
			unlock := j.lock()
			j.interrupt(errStopping)
			unlock()
			return mcp.Message{}, false
		case <-timeout:
			return mcp.Message{}, false
		case <-ctx.Done():
			return mcp.Message{}, false
		}
		check = time.After(j.table.opts.ResumeWithin)
	}
}

func (j *Job) takeQuestion(wanted func(*question) bool) *question {
	defer j.lock()()
	at := slices.IndexFunc(j.events.questions, wanted)
	if at < 0 {
		return nil
	}
	q := j.events.questions[at]
	j.events.questions = slices.Delete(j.events.questions, at, at+1)
	j.updated = time.Now()
	return q
}

// Answer takes the client's answer to a question. One to a question that is not open is ignored.
func (j *Job) Answer(key string, answer mcp.Message) {
	if q := j.takeQuestion(func(q *question) bool { return q.Question == key }); q != nil {
		q.answer <- answer
	}
}

// Questions returns those that wait for an answer.
func (j *Job) Questions() (open []Event) {
	defer j.lock()()
	for _, q := range j.events.questions {
		open = append(open, q.Event)
	}
	return open
}

// Follow sends the events after a number, until ctx ends, the job is Suspended, or it has the Outcome for a response.
// It reports whether it has. A first response may carry a handle in place of the result, unless toEnd is set.
func (j *Job) Follow(ctx context.Context, after int64, toEnd bool, send func(Event)) (ready bool) {
	j.followers.Add(1)
	defer j.followers.Add(-1)
	unlock := j.lock()
	var reportDue <-chan time.Time
	if j.isFleet() && j.Kind == "" {
		reportDue = time.After(time.Until(j.ReportAt))
	}
	unlock()
	for {
		changed := j.changed.Next()
		unlock := j.lock()
		missed := j.events.since(after)
		if missed != nil && !j.isFleet() && j.first.withheld() {
			missed = nil
		}
		ready, suspended := j.running == 0 || j.Kind == Handle && !toEnd, j.suspended > 0
		unlock()
		for _, event := range missed {
			send(event)
			after = event.Number
		}
		if ready || suspended {
			return ready
		}
		select {
		case <-changed:
		case <-reportDue:
			j.giveHandle()
		case <-ctx.Done():
			return false
		}
	}
}

// since needs table.mu.
func (e *events) since(number int64) []Event {
	missed := slices.Clone(e.recent)
	for _, q := range e.questions {
		missed = append(missed, q.Event)
	}
	missed = slices.DeleteFunc(missed, func(event Event) bool { return event.Number <= number })
	slices.SortFunc(missed, func(a, b Event) int { return cmp.Compare(a.Number, b.Number) })
	return missed
}
