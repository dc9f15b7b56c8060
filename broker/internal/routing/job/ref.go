package job

import (
	"context"
	"errors"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/store/postgres"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

const (
	// patience is how long a request waits for a job whose broker neither answers nor is removed.
	patience     = time.Minute
	leaveTimeout = 2 * time.Second
)

// errMoving is for a job that is on its way to another broker.
var errMoving = fault.New(fault.Unavailable, "The call is moving to another broker. Try again shortly.")

// Ref is a job for one request, whichever broker has it. Its methods are those of Job, and wait while the job moves to
// another broker. One goroutine uses it.
type Ref struct {
	own *Job // nil for another broker's

	table     *Table
	owner, id string
	at        cluster.ID
	last      answer
	// unreached says that the latest request got no answer, though a later one may.
	unreached bool
}

// Reach is Find for the jobs of all brokers.
func (t *Table) Reach(ctx context.Context, owner, id string) (*Ref, error) {
	if j := t.Find(owner, id); j != nil {
		return &Ref{own: j}, nil
	} else if t.opts.Cluster == nil {
		return nil, nil
	}
	r := &Ref{table: t, owner: owner, id: id}
	if err := r.ask(ctx, request{}); errors.Is(err, errEvicted) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	if j := t.Find(owner, id); j != nil { // it was adopted meanwhile
		return &Ref{own: j}, nil
	}
	return r, nil
}

// ask repeats a request until the job's broker answers it, so each must be safe to repeat. It gives errEvicted if there
// is no such job.
func (r *Ref) ask(ctx context.Context, in request) error {
	var deadline time.Time
	for {
		err := r.askOnce(ctx, in)
		if r.unreached = err != nil && !errors.Is(err, errEvicted); !r.unreached {
			return err
		}
		if r.at = 0; deadline.IsZero() {
			deadline = time.Now().Add(patience)
		}
		if r.table.linked.Err() != nil || time.Now().After(deadline) {
			return cluster.ErrNoAnswer
		}
		if !clock.Sleep(ctx, retryPause) {
			r.unreached = false
			return context.Cause(ctx)
		}
	}
}

func (r *Ref) askOnce(ctx context.Context, in request) (err error) {
	t := r.table
	if in.Owner, in.ID = r.owner, r.id; r.at == 0 {
		if r.at, err = t.locate(ctx, r.id); err != nil {
			return err
		}
	}
	var out answer
	switch r.at {
	case 0:
	case t.opts.Cluster.Self():
		ctx, served := context.WithCancel(ctx)
		defer served()
		out, err = t.serve(ctx, in)
	default:
		out, err = askJob.Ask(ctx, t.opts.Cluster, r.at, in)
	}
	if err != nil {
		return err
	} else if !out.Found {
		return errEvicted
	}
	r.last = out
	return nil
}

// await is ask for a request that waits for the job, which this broker's stop ends.
func (r *Ref) await(ctx context.Context, in request) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(r.table.linked, cancel)()
	err := r.ask(ctx, in)
	r.unreached = r.unreached || err != nil && r.table.linked.Err() != nil
	return err
}

// ID never fails.
func (r *Ref) ID() (string, error) {
	if r.own != nil {
		return r.own.ID()
	}
	return r.id, nil
}

// State is that at the latest request, for another broker's job.
func (r *Ref) State() State {
	if r.own != nil {
		return r.own.State()
	}
	return r.last.State.state()
}

// Questions are as old as State.
func (r *Ref) Questions() []Event {
	if r.own != nil {
		return r.own.Questions()
	}
	return r.last.Questions
}

// Suspended reports whether this broker has given up on a job that its client can still ask another for.
func (r *Ref) Suspended() bool {
	return r.unreached || r.own != nil && r.own.Suspended()
}

// Unreached reports whether the latest error says nothing of the job, since its broker or the database was away.
func (r *Ref) Unreached() bool { return r.unreached }

// Cancel is Job.Cancel.
func (r *Ref) Cancel(ctx context.Context) (wasRunning bool, _ error) {
	if r.own != nil {
		if wasRunning = r.own.Cancel(ctx); r.own.isCutOff() {
			return false, errMoving
		}
		return wasRunning, nil
	}
	err := r.ask(ctx, request{Action: cancelAction})
	return err == nil && r.last.Yes, err
}

// Answer is Job.Answer.
func (r *Ref) Answer(ctx context.Context, key string, answer mcp.Message) error {
	if r.own != nil {
		r.own.Answer(key, answer)
		return nil
	}
	in := request{Action: answerAction, Question: key, Result: answer.Result}
	if answer.Error != nil {
		in.Refusal = answer.Error.JSON()
	}
	return r.ask(ctx, in)
}

// Wait is Job.Wait.
func (r *Ref) Wait(ctx context.Context, progress func(params mcp.Raw)) {
	if r.own != nil {
		r.own.Wait(ctx, progress)
		return
	}
	in := request{Action: waitAction, WantProgress: progress != nil}
	for ctx.Err() == nil && r.State().Status == Running && r.await(ctx, in) == nil && r.last.Events != nil {
		in.Result = r.last.Events[0].Params
		progress(in.Result)
	}
}

// Follow is Job.Follow.
func (r *Ref) Follow(ctx context.Context, after int64, toEnd bool, send func(Event)) (ready bool) {
	if r.own != nil {
		return r.own.Follow(ctx, after, toEnd, send)
	}
	for !ready {
		if err := r.await(ctx, request{Action: followAction, After: after, ToEnd: toEnd}); err != nil {
			return errors.Is(err, errEvicted) // as Outcome will say
		}
		for _, event := range r.last.Events {
			send(event)
			after = event.Number
		}
		ready = r.last.Yes
	}
	return true
}

// Report is Job.Report.
func (r *Ref) Report(ctx context.Context, byHandle bool, reserve Reserve) (mcp.Raw, error) {
	return r.fetch(ctx, request{Action: reportAction, ByHandle: byHandle}, reserve)
}

// Outcome is Job.Outcome.
func (r *Ref) Outcome(ctx context.Context, reserve Reserve) (mcp.Object, error) {
	if r.own != nil { // without a copy
		result, err := r.own.Outcome(ctx, reserve)
		r.unreached = errors.Is(err, postgres.ErrUnreachable)
		return result, err
	}
	result, err := r.fetch(ctx, request{Action: outcomeAction}, reserve)
	return mcp.AsObject(result), err
}

// fetch gets another broker's large result only once this one has the memory for it.
func (r *Ref) fetch(ctx context.Context, in request, reserve Reserve) (mcp.Raw, error) {
	for r.own == nil {
		err := r.ask(ctx, in)
		switch out := r.last; {
		case err != nil:
			return nil, err
		case out.Refusal != nil:
			return nil, mcp.ParseError(out.Refusal)
		case out.Failure != nil:
			return nil, out.Failure
		case out.Needs == 0:
			return out.Result, nil
		}
		_ = reserve(0) // which only releases: the other broker may be waiting for this memory
		if in.Reserved, r.own = r.last.Needs, r.table.Find(r.owner, r.id); r.own == nil {
			if err := reserve(in.Reserved); err != nil {
				return nil, err
			}
		}
	}
	result, err := r.own.result(ctx, in, reserve)
	r.unreached = errors.Is(err, postgres.ErrUnreachable)
	return result, err
}

// Leave is Job.Leave. If another broker does not hear it, that one only keeps the job for longer.
func (r *Ref) Leave(delivered bool) {
	if r.own != nil {
		r.own.Leave(delivered)
	} else if !r.unreached {
		ctx, cancel := context.WithTimeout(r.table.ctx, leaveTimeout)
		defer cancel()
		_ = r.askOnce(ctx, request{Action: leaveAction, Delivered: delivered})
	}
}
