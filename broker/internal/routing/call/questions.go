package call

import (
	"context"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/go-json-experiment/json/jsontext"
	"golang.org/x/sync/errgroup"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fair"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/group"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	maxRounds    = 64
	maxQuestions = 64 // in one round
	// idlePause follows a round that asks nothing, and only wants to be called again.
	idlePause  = 50 * time.Millisecond
	retryPause = time.Second

	abandonTimeout = 2 * time.Second
	// Past its share of maxOpenQuestions, a revoked credential's question is left to expire.
	maxOpenQuestions = 4096
)

var errTooManyRounds = fault.New(fault.InvalidResult,
	"The server asked for input %d times in one call, which is the limit. The call may have run in part.", maxRounds)

// Questions says how a server's questions, such as elicitations, reach the client. With the zero value the call's job
// asks them, if the client's capabilities allow.
type Questions struct {
	// AsResults is set for a client that takes input_required results. Its next call then brings their sealed State,
	// and its Responses.
	AsResults        bool
	State, Responses mcp.Raw
}

// questioner is a server that asks one caller's questions.
type questioner struct {
	caller *authn.Principal
	node   *fleet.Node
	server string
}

// send sends a request about the question that has this state.
func (q questioner) send(ctx context.Context, method string, requestState mcp.Raw) error {
	request := wire.Call{Server: q.server, Method: method, Extra: withInput(nil, requestState, nil)}
	request.Credential = q.caller.ID
	_, err := q.node.Link.Call(ctx, request, fleet.Caller{Share: q.caller.Share()})
	return err
}

func asksForInput(result mcp.Object) bool { return result.Text("resultType") == mcp.InputRequired }

func withInput(extra, requestState, responses mcp.Raw) mcp.Raw {
	if requestState == nil && responses == nil {
		return extra
	}
	params := append(mcp.AsObject(extra),
		mcp.Member{Name: "requestState", Value: requestState}, mcp.Member{Name: "inputResponses", Value: responses})
	return slices.DeleteFunc(params, func(m mcp.Member) bool { return m.Value == nil }).JSON()
}

// isParked reports whether the state is that of a legacy server's call, which waits on the node for the answer.
func isParked(requestState mcp.Raw) bool {
	return strings.HasPrefix(mcp.Unquote(requestState), wire.ParkedPrefix)
}

// askClient asks the questions until the call ends or the server takes one of them back. A task shows them all at once,
// and a stream one by one.
func (c *state) askClient(server questioner, requestState mcp.Raw, questions mcp.Object) mcp.Raw {
	var watcher sync.WaitGroup
	defer watcher.Wait()
	ctx, cancel := context.WithCancel(c.ctx)
	defer cancel()
	if isParked(requestState) {
		watcher.Go(func() {
			defer fault.LogPanic(ctx)
			for server.send(ctx, mcp.Listen, requestState) != nil { // it succeeds when a question is taken back
				if !clock.Sleep(ctx, retryPause) {
					return
				}
			}
			cancel()
		})
	}
	if len(questions) == 0 {
		clock.Sleep(ctx, idlePause)
		return nil
	}
	responses := make(mcp.Object, len(questions))
	var asking errgroup.Group
	if !c.Job.IsTask() {
		asking.SetLimit(1)
	}
	for i, question := range questions {
		asking.Go(func() error {
			defer fault.LogPanic(ctx)
			responses[i] = mcp.Member{Name: question.Name, Value: c.ask(ctx, question)}
			return nil
		})
	}
	_ = asking.Wait() // none fails
	return slices.DeleteFunc(responses, func(m mcp.Member) bool { return m.Value == nil }).JSON()
}

// ask returns nil if ctx has ended. The questions that are still open then come again.
func (c *state) ask(ctx context.Context, question mcp.Member) (response mcp.Raw) {
	asked := mcp.AsObject(question.Value)
	method, params := asked.Text("method"), asked.Object("params")
	refusal := mcp.Errorf(mcp.CodeInvalidRequest, "The client does not support %.100s.", method)
	if mcp.CanAnswer(c.Client.Capabilities, method, params) && ctx.Err() == nil {
		response, refusal = c.row.Ask(ctx, c.Connection, question.Name, method, params.JSON())
	}
	switch {
	case refusal == nil:
		return response
	case ctx.Err() != nil:
		return nil
	}
	return mcp.Object{{Name: wire.Refusal, Value: refusal.JSON()}}.JSON()
}

// stateLabel ties a state to one caller and one request, however the client spells its JSON the next time.
func stateLabel(q questioner, request wire.Call) string {
	params := mcp.AsObject(request.Extra)
	arguments := jsontext.Value(slices.Concat(request.Arguments, params.Get("arguments")))
	_ = arguments.Canonicalize() // what is not quite JSON counts as it is
	name := request.Tool + params.Text(mcp.NameParam(request.Method))
	sum := sha256.Sum256(arguments)
	return fmt.Sprintf("%q %q %q %q %q %x", q.caller.ID, q.node.ID, q.server, request.Method, name, sum)
}

func (p *Pipeline) sealState(q questioner, request wire.Call, requestState mcp.Raw) mcp.Raw {
	expiry := binary.BigEndian.AppendUint64(nil, uint64(time.Now().Add(p.StateTTL).UnixMilli()))
	sealed := p.Sealer.Seal(append(expiry, requestState...), stateLabel(q, request))
	return mcp.Quote(base64.RawURLEncoding.EncodeToString(sealed))
}

func (p *Pipeline) openState(q questioner, request wire.Call, sealed mcp.Raw) (mcp.Raw, error) {
	if mcp.Absent(sealed) {
		return nil, nil
	}
	opened, err := base64.RawURLEncoding.Strict().DecodeString(mcp.Unquote(sealed))
	if err == nil {
		opened, err = p.Sealer.Open(opened, stateLabel(q, request))
	}
	if err != nil {
		return nil, mcp.Errorf(mcp.CodeInvalidParams,
			"The requestState was altered, or is that of another caller or request. Nothing was run.")
	}
	if time.Now().UnixMilli() > int64(binary.BigEndian.Uint64(opened)) {
		return nil, mcp.Errorf(mcp.CodeInvalidParams,
			"The requestState has expired. The call may have run in part; start it again without the state.")
	}
	return opened[8:], nil
}

// abandon spares a server the wait for an answer that will not come. It gives up one question, or with a nil state
// all that the server has asked this caller.
func (q questioner) abandon(ctx context.Context, requestState mcp.Raw) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), abandonTimeout)
	defer cancel()
	defer fault.LogPanic(ctx)
	_ = q.send(ctx, wire.Abandon, requestState) // if this does not arrive, the question expires
}

// openQuestions abandons the questions of a credential that is revoked between two rounds, when it has no request
// that could be cancelled.
type openQuestions struct {
	ctx     context.Context
	stop    context.CancelFunc
	workers group.Group

	mu       sync.Mutex
	expiries map[questioner]*time.Timer
	usage    fair.Usage
}

func (o *openQuestions) add(q questioner, requestState mcp.Raw) {
	if !isParked(requestState) {
		return
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if expiry := o.expiries[q]; expiry != nil {
		expiry.Reset(wire.QuestionTimeout)
		return
	}
	share := q.caller.Share()
	if !o.usage.Take(maxOpenQuestions, share, 1) {
		return
	}
	expiry := time.NewTimer(wire.QuestionTimeout)
	o.expiries[q] = expiry
	o.workers.Go(func() {
		valid, release := q.caller.Bind(o.ctx)
		defer release()
		select {
		case <-expiry.C:
		case <-valid.Done():
			if o.ctx.Err() == nil {
				q.abandon(o.ctx, nil)
			}
		}
		o.mu.Lock()
		defer o.mu.Unlock()
		delete(o.expiries, q)
		o.usage.Release(share, 1)
	})
}
