package call_test

import (
	"bytes"
	"context"
	"errors"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/broker/internal/routing/job"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/broker/internal/testbed/inmemory"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// setup has one destructive tool, "wipe", behind each kind of target.
type setup struct {
	*inmemory.Broker
	node     *fleet.Node
	link     *inmemory.Link
	requests map[string]call.Request
}

func newSetup(t testing.TB) setup {
	s := setup{Broker: inmemory.New(t)}
	s.node, s.link = s.AddNode("pi", "wipe", "read")
	access := func(caller *authn.Principal) authz.Level { return caller.Scope().PluginAccess("notes", "wipe_notes") }
	s.Tools.SetPlugins([]*toolset.PluginTool{{
		Name: "wipe_notes", Definition: mcp.AsObject(mcp.Raw(`{"name":"wipe_notes"}`)), Access: access,
		Permit: func(caller *authn.Principal, level authz.Level) func() bool {
			return func() bool { return access(caller) >= level }
		},
		Destroys: func(context.Context, *authn.Principal, mcp.Raw) (bool, error) { return true, nil },
		Call: func(ctx context.Context, _ *authn.Principal, _ authz.Level, args mcp.Raw, _ func(
			mcp.Raw,
		)) (mcp.Raw, error) {
			return s.link.Call(ctx, wire.Call{Tool: "wipe_notes", Arguments: args}, fleet.Caller{})
		},
	}}, nil)
	s.requests = map[string]call.Request{
		"node":       {Tool: "wipe", Arguments: mcp.Raw(`{"node_id":"pi"}`)},
		"server":     {Tool: "wipe", Endpoint: toolset.Endpoint{Node: s.node, Server: "app"}},
		"plugin":     {Tool: "wipe_notes"},
		"runtime":    {Runtime: &call.RuntimeRequest{Node: "pi", Method: http.MethodPost}},
		"fleet_call": {Tool: toolset.CallTool, Arguments: mcp.Raw(`{"tool":"wipe","nodes":"pi"}`)},
	}
	return s
}

// start returns a channel for the call's outcome, which for a fleet_call is that of its one row.
func (s setup) start(ctx context.Context, caller *authn.Principal, kind string) <-chan fault.Code {
	outcome := make(chan fault.Code, 1)
	go func() {
		result, err := s.Call(ctx, caller, s.requests[kind])
		switch rows := result.Object("structuredContent").Array("results"); {
		case err != nil:
			outcome <- fault.CodeOf(err)
		case len(rows) > 0:
			outcome <- fault.Code(mcp.AsObject(rows[0]).Object("error").Text("code"))
		default:
			outcome <- ""
		}
	}()
	return outcome
}

func eachTarget(t *testing.T, test func(t *testing.T, s setup, kind string)) {
	for _, kind := range []string{"node", "server", "plugin", "runtime", "fleet_call"} {
		t.Run(kind, func(t *testing.T) { test(t, newSetup(t), kind) })
	}
}

func TestEveryTargetIsAuthorizedAndAudited(t *testing.T) {
	eachTarget(t, func(t *testing.T, s setup, kind string) {
		narrow := s.Token(authz.ScopeSpec{Tools: []string{"read"}})
		refusal := <-s.start(t.Context(), narrow, kind)
		records := s.Outcomes(narrow)
		if refusal == "" || s.link.Calls.Load() != 0 || !slices.Contains(records, string(refusal)) {
			t.Errorf("a narrow token got %q after %d calls, audited as %+v", refusal, s.link.Calls.Load(), records)
		}
		full := s.Token(authz.ScopeSpec{})
		outcome := <-s.start(t.Context(), full, kind)
		records = s.Outcomes(full)
		if outcome != "" || s.link.Calls.Load() != 1 || !slices.Contains(records, audit.OK) {
			t.Errorf("a full token got %q after %d calls, audited as %+v", outcome, s.link.Calls.Load(), records)
		}
	})
}

func TestEveryTargetWaitsForApproval(t *testing.T) {
	eachTarget(t, func(t *testing.T, s setup, kind string) {
		caller := s.Token(authz.ScopeSpec{Approve: true})
		for _, want := range []fault.Code{fault.NotApproved, ""} {
			outcome := s.start(t.Context(), caller, kind)
			for len(s.Approvals.List()) == 0 && len(outcome) == 0 {
				time.Sleep(time.Millisecond)
			}
			if s.link.Calls.Load() != 0 || len(outcome) > 0 {
				t.Fatal("the call did not wait")
			}
			if _, err := s.Approvals.Decide(s.Credentials.Local(), s.Approvals.List()[0].ID, want == ""); err != nil {
				t.Fatal(err)
			}
			if got := <-outcome; got != want {
				t.Errorf("got %q, want %q", got, want)
			}
		}
	})
}

func TestAnEditCancelsTheCallsThatItTakesAway(t *testing.T) {
	eachTarget(t, func(t *testing.T, s setup, kind string) {
		running := make(chan context.Context)
		s.link.Answer = func(ctx context.Context, _ wire.Call) (mcp.Raw, error) {
			running <- ctx
			<-ctx.Done()
			return nil, context.Cause(ctx)
		}
		caller := s.Token(authz.ScopeSpec{})
		edit := func(to authz.ScopeSpec) {
			_, err := s.Credentials.EditToken(s.Credentials.Local(),
				caller.ID, func(scope *authz.ScopeSpec, _ *time.Time) error {
					*scope = to
					return nil
				})
			if err != nil {
				t.Fatal(err)
			}
		}
		outcome := s.start(t.Context(), caller, kind)
		ctx := <-running
		edit(authz.ScopeSpec{Approve: true})
		if ctx.Err() != nil {
			t.Error("an edit that still allows the call cancelled it")
		}
		edit(authz.ScopeSpec{ReadOnly: true})
		if got := <-outcome; got != fault.Forbidden {
			t.Errorf("got %q", got)
		}
	})
}

func TestNoTargetPassesOnAPanicOrABadResult(t *testing.T) {
	eachTarget(t, func(t *testing.T, s setup, kind string) {
		caller := s.Token(authz.ScopeSpec{})
		for want, answer := range map[fault.Code]func() mcp.Raw{
			fault.Internal:       func() mcp.Raw { panic("crash") },
			fault.InvalidResult:  func() mcp.Raw { return mcp.Raw("[]") },
			fault.ResultTooLarge: func() mcp.Raw { return mcp.TextResult(strings.Repeat("x", 1<<20)) },
		} {
			s.link.Answer = func(context.Context, wire.Call) (mcp.Raw, error) { return answer(), nil }
			if got := <-s.start(t.Context(), caller, kind); got != want {
				t.Errorf("got %q, want %q", got, want)
			}
		}
	})
}

func TestSharedArgumentsWaitForMemoryAndReleaseIt(t *testing.T) {
	s := newSetup(t)
	caller := s.Token(authz.ScopeSpec{})
	arguments := mcp.Encode(map[string]string{"text": strings.Repeat("x", 700<<10)})
	request := call.Request{Tool: "read", Node: s.node, Arguments: arguments, SharesArguments: true}
	s.link.Answer = func(context.Context, wire.Call) (mcp.Raw, error) {
		s.link.Answer = func(context.Context, wire.Call) (mcp.Raw, error) { return mcp.Raw("{}"), nil }
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
		defer cancel()
		if _, err := s.Call(ctx, caller, request); !errors.Is(err, job.ErrNotStarted) {
			t.Errorf("a second copy, for which there is no memory, got %v", err)
		}
		return mcp.Raw("{}"), nil
	}
	for range 3 {
		if _, err := s.Call(t.Context(), caller, request); err != nil {
			t.Fatal(err)
		}
	}
}

func TestAQuestionsStateServesOnlyItsCallerAndRequest(t *testing.T) {
	s := newSetup(t)
	s.link.Answer = func(_ context.Context, sent wire.Call) (mcp.Raw, error) {
		if state := mcp.AsObject(sent.Extra).Text("requestState"); state != "" {
			return mcp.TextResult(state), nil
		}
		return mcp.Raw(`{"resultType":"input_required","requestState":"the server's"}`), nil
	}
	asker := s.Token(authz.ScopeSpec{})
	send := func(caller *authn.Principal, arguments string, state mcp.Raw) (mcp.Object, error) {
		return s.Call(t.Context(), caller, call.Request{
			Tool: "read", Arguments: mcp.Raw(arguments), Questions: call.Questions{AsResults: true, State: state},
		})
	}
	question, _ := send(asker, `{"node_id":"pi","a":1,"b":2}`, nil)
	state := question.Get("requestState")
	result, err := send(asker, `{"b":2, "a":1,"node_id":"pi"}`, state)
	if !bytes.Contains(result.JSON(), []byte("the server's")) {
		t.Errorf("the same request got %s, %v", result.JSON(), err)
	}
	if _, err := send(asker, `{"node_id":"pi","a":1,"b":3}`, state); err == nil {
		t.Error("other arguments were taken")
	}
	if _, err := send(s.Token(authz.ScopeSpec{}), `{"node_id":"pi","a":1,"b":2}`, state); err == nil {
		t.Error("another caller was taken")
	}
}

// Parsing copies the members' names, which the many calls of a fleet_call must not all do at once.
func TestSharedArgumentsAreNotParsedBeforeTheyHaveMemory(t *testing.T) {
	s := newSetup(t)
	caller := s.Token(authz.ScopeSpec{})
	notAnObject := mcp.Quote(strings.Repeat("x", 700<<10))
	request := call.Request{Tool: "read", Node: s.node, Arguments: notAnObject, SharesArguments: true}
	taken, _ := s.ArgumentCopies.Try(caller.ID, int64(len(notAnObject)))
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	if _, err := s.Call(ctx, caller, request); !errors.Is(err, job.ErrNotStarted) {
		t.Errorf("without memory, got %v", err)
	}
	taken.Release()
	if _, err := s.Call(t.Context(), caller, request); !fault.Is(err, fault.InvalidArgument) {
		t.Errorf("with memory, got %v", err)
	}
}

func TestANodeThatIsDisabledWhileACallWaitsForMemoryIsNotCalled(t *testing.T) {
	s := newSetup(t)
	caller := s.Token(authz.ScopeSpec{})
	arguments := mcp.Encode(map[string]string{"text": strings.Repeat("x", 700<<10)})
	taken, _ := s.ArgumentCopies.Try(caller.ID, int64(len(arguments)))
	waiting := s.Jobs.New(caller, job.Client{Tasks: job.TaskAtOnce})
	authorized := waiting.Changed() // it becomes a task just before it waits
	failed := make(chan error)
	go func() {
		request := call.Request{Tool: "read", Node: s.node, Arguments: arguments, SharesArguments: true, Job: waiting}
		_, err := s.Call(t.Context(), caller, request)
		failed <- err
	}()
	<-authorized
	if err := s.node.Apply(s.Credentials.Local(), fleet.Change{Enabled: new(false)}); err != nil {
		t.Error(err)
	}
	taken.Release()
	err := <-failed
	if !fault.Is(err, fault.UnknownNode) || s.link.Calls.Load() != 0 {
		t.Errorf("got %v, after %d calls", err, s.link.Calls.Load())
	}
}
