package job

import (
	"bytes"
	"context"
	"errors"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/broker/internal/platform/store/postgres"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

const (
	// followGap is how long a client on another broker counts as present between two of that broker's requests.
	followGap = 2 * time.Second
	// memoryTimeout bounds the wait for memory, during which the asking broker holds its own.
	memoryTimeout = 2 * time.Second
)

// askJob is what a Ref asks of the job's broker. After an error the Ref asks again, so the job's own are in the answer.
const askJob cluster.Method[request, answer] = "job/ask"

// action names a method of Job. Without one, a request asks only for the state.
type action string

const (
	cancelAction  action = "cancel"
	answerAction  action = "answer"
	waitAction    action = "wait"
	followAction  action = "follow"
	reportAction  action = "report"
	outcomeAction action = "outcome"
	leaveAction   action = "leave"
)

// request has the arguments of all actions. JSON is sent as bytes, so that it arrives unchanged.
type request struct {
	Owner, ID string
	Action    action

	Question string
	// Result is the answer to Question, or for a wait the progress that is known.
	Result, Refusal []byte
	After           int64
	// Reserved is the memory that the asking broker has for a result.
	Reserved int64

	WantProgress, ToEnd, ByHandle, Delivered bool
}

type answer struct {
	Found     bool
	State     toldState
	Questions []Event

	// Yes is what Cancel or Follow has returned.
	Yes             bool
	Events          []Event
	Result, Refusal []byte
	Failure         *fault.Error
	// Needs is set in place of a result that lacks the memory that it needs, on either broker.
	Needs int64
}

func (t *Table) serve(ctx context.Context, in request) (out answer, err error) {
	claimed := t.isClaimed(in.ID) // asked first, since a job is in the table before its claim ends
	j := t.Find(in.Owner, in.ID)
	if j == nil && claimed {
		return out, errMoving
	} else if j == nil {
		return out, nil
	}
	switch in.Action {
	case cancelAction:
		out.Yes = j.Cancel(ctx)
	case answerAction:
		message := mcp.Message{Result: in.Result}
		if in.Refusal != nil {
			message.Error = mcp.ParseError(in.Refusal)
		}
		j.Answer(in.Question, message)
	case waitAction:
		out.Events, err = j.nextProgress(ctx, in)
	case followAction:
		out.Events, out.Yes, err = j.nextEvents(ctx, in)
	case reportAction, outcomeAction:
		out, err = j.fetch(ctx, in)
	case leaveAction:
		j.Leave(in.Delivered)
	}
	out.Found, out.Questions, out.State = true, j.Questions(), tell(j.State())
	if j.isCutOff() {
		return answer{}, errMoving
	}
	return out, errors.Join(err, ctx.Err())
}

// nextProgress is Wait, but also returns at a progress that the asking broker does not know.
func (j *Job) nextProgress(ctx context.Context, in request) (events []Event, _ error) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	j.Wait(ctx, func(params mcp.Raw) {
		if in.WantProgress && !bytes.Equal(params, in.Result) {
			events = []Event{{Params: params}}
			stop()
		}
	})
	if events == nil && j.Suspended() {
		return nil, errMoving
	}
	return events, nil
}

// nextEvents is Follow, but also returns once there are events.
func (j *Job) nextEvents(ctx context.Context, in request) (events []Event, ready bool, _ error) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	ready = j.Follow(ctx, in.After, in.ToEnd, func(event Event) {
		if events == nil {
			j.followers.Add(1)
			time.AfterFunc(followGap, func() { j.followers.Add(-1) })
		}
		events = append(events, event)
		stop()
	})
	if events == nil && !ready {
		return nil, false, errMoving
	}
	return events, ready, nil
}

// fetch holds the result's memory until ctx ends.
func (j *Job) fetch(ctx context.Context, in request) (out answer, err error) {
	out.Result, err = j.result(ctx, in, func(size int64) error {
		if size <= max(in.Reserved, memory.Small) {
			limited, cancel := context.WithTimeout(ctx, memoryTimeout)
			defer cancel()
			if held, err := j.table.opts.Results.Wait(limited, j.caller.Share(), size); err == nil {
				context.AfterFunc(ctx, held.Release)
				return nil
			}
		}
		out.Needs = size
		return errMoving
	})
	switch refusal, refused := errors.AsType[*mcp.Error](err); {
	case errors.Is(err, postgres.ErrUnreachable):
		return out, err
	case refused:
		out.Refusal = refusal.JSON()
	case err != nil && out.Needs == 0:
		out.Failure = fault.Public(ctx, err)
	}
	return out, nil
}

func (j *Job) result(ctx context.Context, in request, reserve Reserve) (mcp.Raw, error) {
	if in.Action == reportAction {
		return j.Report(ctx, in.ByHandle, reserve)
	}
	outcome, err := j.Outcome(ctx, reserve)
	return outcome.JSON(), err
}
