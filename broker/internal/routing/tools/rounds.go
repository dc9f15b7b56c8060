package tools

import (
	"cmp"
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

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	maxRounds, maxQuestions = 64, 64
	// idlePause is for a round that asks nothing, and only wants to be called again.
	idlePause = 50 * time.Millisecond
)

// Dialogue says how a server's questions reach the client. The zero value refuses them.
type Dialogue struct {
	// Rounds is set for a client that takes input_required results. Its next
	// call then brings their sealed State, and its Responses.
	Rounds           bool
	State, Responses mcp.Raw
	// Ask puts one question to any other client, and waits for the answer.
	Ask func(ctx context.Context, method string, params mcp.Raw) (mcp.Raw, *mcp.Error)
}

func asksForInput(result mcp.Object) bool {
	kind := result.Get("resultType")
	return kind != nil && mcp.Unquote(kind) == mcp.InputRequired
}

// converse sends a call to a node, as often as its server's questions make necessary.
func (s *Service) converse(
	ctx context.Context, caller *authn.Principal, node *fleet.Node, call wire.Call, request Request,
	record *audit.Record,
) (mcp.Object, error) {
	call.Credential = caller.ID
	first, responses := call, request.Responses
	state, err := s.openState(caller, node, first, request.State)
	if err != nil {
		return nil, err
	}
	for range maxRounds {
		call.Extra = withInput(first.Extra, state, responses)
		node.Calls.Add(1)
		raw, err := node.Link.Call(ctx, call, request.Caller)
		if err != nil {
			return nil, err
		}
		record.ResultBytes += int64(len(raw))
		result, err := s.checkResult(raw)
		if err != nil || !asksForInput(result) {
			return result, err
		}
		questions := result.Object("inputRequests")
		state = result.Get("requestState")
		if len(questions) > maxQuestions || len(questions) == 0 && state == nil ||
			mcp.NameParam(cmp.Or(call.Method, mcp.CallTool)) == "" {
			return nil, fault.New(fault.InvalidResult, "The server asked for input in a way that MCP does not allow.")
		}
		if request.Rounds {
			if isParked(state) {
				s.asked.note(caller, node, call.Server)
			}
			if state != nil {
				result.Set("requestState", s.sealState(caller, node, first, state))
			}
			return result, nil
		}
		asking, done := whileAsked(ctx, askedAt{caller, node, call.Server}, state)
		responses = request.answer(asking, questions)
		done()
		if ctx.Err() != nil {
			abandon(ctx, caller, node, call.Server, state)
			return nil, context.Cause(ctx)
		}
	}
	abandon(ctx, caller, node, call.Server, state)
	return nil, fault.New(fault.InvalidResult,
		"The server asked for input %d times in one call, which is the limit. The call may have run in part.",
		maxRounds)
}

func withInput(extra, state, responses mcp.Raw) mcp.Raw {
	if state == nil && responses == nil {
		return extra
	}
	params := append(mcp.AsObject(extra), mcp.Member{Name: "requestState", Value: state},
		mcp.Member{Name: "inputResponses", Value: responses})
	return slices.DeleteFunc(params, func(m mcp.Member) bool { return m.Value == nil }).JSON()
}

func isParked(state mcp.Raw) bool { return strings.HasPrefix(mcp.Unquote(state), wire.ParkedPrefix) }

// whileAsked returns a context that ends when the server takes one of a state's questions back.
func whileAsked(ctx context.Context, at askedAt, state mcp.Raw) (_ context.Context, done func()) {
	ctx, cancel := context.WithCancel(ctx)
	var watcher sync.WaitGroup
	if isParked(state) {
		watcher.Go(func() {
			defer fault.LogPanic(ctx)
			call := wire.Call{Server: at.server, Method: mcp.Listen, Extra: withInput(nil, state, nil)}
			call.Credential = at.caller.ID
			for more := true; more; more = clock.Sleep(ctx, retryPause) {
				if _, err := at.node.Link.Call(ctx, call, fleet.Caller{}); err == nil {
					cancel()
				}
			}
		})
	}
	return ctx, func() {
		cancel()
		watcher.Wait()
	}
}

// answer asks the questions one by one, until ctx ends.
func (r Request) answer(ctx context.Context, questions mcp.Object) mcp.Raw {
	if len(questions) == 0 {
		clock.Sleep(ctx, idlePause)
		return nil
	}
	var responses mcp.Object
	for _, question := range questions {
		asked := mcp.AsObject(question.Value)
		method, params := asked.Text("method"), asked.Object("params")
		var response mcp.Raw
		refusal := mcp.Errorf(mcp.CodeInvalidRequest, "The client does not support %.100s.", method)
		if r.Ask != nil && mcp.CanAnswer(r.Client.Capabilities, method, params) && ctx.Err() == nil {
			response, refusal = r.Ask(ctx, method, params.JSON())
		}
		if refusal != nil && ctx.Err() != nil {
			break // those that are still open come again
		}
		if refusal != nil {
			response = mcp.Object{{Name: wire.Refusal, Value: refusal.JSON()}}.JSON()
		}
		responses = append(responses, mcp.Member{Name: question.Name, Value: response})
	}
	return responses.JSON()
}

// bindingOf ties a state to one caller and one request, however the client spells its JSON the next time.
func bindingOf(caller *authn.Principal, node *fleet.Node, call wire.Call) string {
	params := mcp.AsObject(call.Extra)
	arguments := jsontext.Value(slices.Concat(call.Arguments, params.Get("arguments")))
	_ = arguments.Canonicalize() // what is not quite JSON counts as it is
	about := call.Tool + params.Text(mcp.NameParam(call.Method))
	return fmt.Sprintf("%q %q %q %q %q %x", caller.ID, node.ID, call.Server, call.Method, about,
		sha256.Sum256(arguments))
}

func (s *Service) sealState(caller *authn.Principal, node *fleet.Node, call wire.Call, state mcp.Raw) mcp.Raw {
	expiry := binary.BigEndian.AppendUint64(nil, uint64(time.Now().Add(s.opts.StateLife).UnixMilli()))
	return mcp.Quote(base64.RawURLEncoding.EncodeToString(s.opts.Sealer.Seal(append(expiry, state...),
		bindingOf(caller, node, call))))
}

func (s *Service) openState(
	caller *authn.Principal, node *fleet.Node, call wire.Call, sealed mcp.Raw,
) (mcp.Raw, error) {
	if mcp.Absent(sealed) {
		return nil, nil
	}
	opened, err := base64.RawURLEncoding.Strict().DecodeString(mcp.Unquote(sealed))
	if err == nil {
		opened, err = s.opts.Sealer.Open(opened, bindingOf(caller, node, call))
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
