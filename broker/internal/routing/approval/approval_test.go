package approval

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/event"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

// disk is a store that keeps nothing, and whose writes a test can fail or interleave with.
type disk struct {
	store.Store
	write func() error
}

func (*disk) View(context.Context, func(store.Tx) error) error { return nil }

func (d *disk) Update(context.Context, func(store.Tx) error) error { return d.write() }

type fixture struct {
	*Queue
	t     *testing.T
	disk  *disk
	owner *authn.Principal
}

// run gives a test a queue, and a clock of its own.
func run(t *testing.T, test func(*testing.T, fixture)) {
	synctest.Test(t, func(t *testing.T) {
		f := fixture{t: t, disk: &disk{write: func() error { return nil }}}
		f.owner = f.principal("owner")
		f.Queue = &Queue{Timeout: time.Minute, Audit: must.Get(audit.Open(f.disk, audit.Retention{}, zerolog.Nop()))}
		defer f.Audit.Close()
		defer f.Close()
		test(t, f)
	})
}

func (f fixture) principal(name string) *authn.Principal {
	return authn.NewPrincipal(f.t.Context(), authn.MCPToken, name, name, authz.Scope{Approve: true})
}

func (f fixture) call(who string, n int) Call {
	return Call{Caller: f.principal(who), Tool: "t", Arguments: mcp.Encode(map[string]int{"n": n})}
}

func (f fixture) hold(ctx context.Context, call Call, waiter Waiter) chan error {
	outcome := make(chan error, 1)
	go func() { outcome <- f.Hold(ctx, call, waiter) }()
	synctest.Wait()
	return outcome
}

// leave makes a call whose client has left already.
func (f fixture) leave(call Call) {
	gone, cancel := context.WithCancel(f.t.Context())
	cancel()
	check.Equal[error](f.t, "a call without a client", f.Hold(f.t.Context(), call, Waiter{Connection: gone}),
		errClientLeft)
}

func (f fixture) allowFirst() { must.Get(f.Decide(f.owner, f.List()[0].ID, true)) }

func TestWaitingCallsAreSharedFairlyAndExpire(t *testing.T) {
	run(t, func(t *testing.T, f fixture) {
		var outcomes []chan error
		for range 2 * maxCalls {
			outcomes = append(outcomes, f.hold(t.Context(), f.call("greedy", 0), Waiter{}))
		}
		outcomes = append(outcomes, f.hold(t.Context(), f.call("other", 0), Waiter{}))
		waiting := f.List()
		if len(waiting) != maxCalls+1 || waiting[maxCalls].WhoID != "other" {
			t.Fatalf("%d calls wait", len(waiting))
		}
		counts := map[fault.Code]int{}
		for _, outcome := range outcomes {
			counts[fault.CodeOf(<-outcome)]++
		}
		if counts[fault.RateLimited] != maxCalls || counts[fault.NotApproved] != maxCalls+1 || len(f.List()) != 0 {
			t.Errorf("got %v, and %d are still listed", counts, len(f.List()))
		}
	})
}

func TestMarkedRequestsAreBoundedExpireAndCrowdOutNothing(t *testing.T) {
	run(t, func(t *testing.T, f fixture) {
		f.leave(f.call("other", 0))
		for n := range 3 * maxLeft {
			f.leave(f.call("greedy", n))
		}
		huge := f.call("greedy", 0)
		huge.Arguments = mcp.Quote(strings.Repeat("x", maxLeftBytes))
		f.leave(huge)
		list := f.List()
		check.Equal(t, "the count, the first and the last",
			fmt.Sprintf("%d %s %s", len(list), list[0].Who, list[len(list)-1].Arguments), `64 other {"n":191}`)
		for n := range maxCalls {
			f.hold(t.Context(), f.call("greedy", -1-n), Waiter{})
		}
		check.Equal(t, "waiting", f.Waiting(), maxCalls)
		time.Sleep(leftTTL - time.Second)
		check.Equal(t, "listed before the hour", len(f.List()), len(list))
		time.Sleep(sweepInterval + time.Second)
		f.mu.Lock()
		defer f.mu.Unlock()
		check.Equal(t, "in memory after it", len(f.requests), 0)
	})
}

func TestAllowancesExpireAndAreBounded(t *testing.T) {
	run(t, func(t *testing.T, f fixture) {
		f.leave(f.call("a", 0))
		f.allowFirst()
		f.leave(f.call("b", 0))
		must.Get(f.AllowTool(f.owner, f.List()[0].ID))
		for _, step := range []struct {
			sleep time.Duration
			want  int
		}{{15*time.Minute - 1, 2}, {1, 1}, {45*time.Minute - 1, 1}, {1, 0}} {
			time.Sleep(step.sleep)
			check.Equal(t, "allowances", len(f.Allowances()), step.want)
		}
		for n := range maxAllowances + 1 {
			f.leave(f.call("a", n))
			f.allowFirst()
		}
		check.Equal(t, "allowances", len(f.Allowances()), maxAllowances)
	})
}

func TestATaskWaitsForADayFromItsStartAndItsCancelIsFinal(t *testing.T) {
	run(t, func(t *testing.T, f fixture) {
		var patient atomic.Bool
		call := f.call("a", 0)
		call.StartedAt = time.Now().Add(-time.Hour)
		outcome := f.hold(t.Context(), call, Waiter{Patient: patient.Load})
		check.Equal(t, "a plain call's time", time.Until(f.List()[0].ExpiresAt), time.Minute)
		patient.Store(true)
		expires := f.List()[0].ExpiresAt
		check.Equal(t, "a task's time", time.Until(expires), 23*time.Hour)
		check.Contains(t, fmt.Sprint(<-outcome), "within 24h")
		check.Equal(t, "it ended as listed", time.Until(expires), 0)

		ctx, cancel := context.WithCancel(t.Context())
		outcome = f.hold(ctx, f.call("a", 0), Waiter{Patient: patient.Load})
		cancel()
		check.Equal(t, "cancelled", <-outcome, context.Canceled)
		check.Equal(t, "listed", len(f.List()), 0)

		outcome = f.hold(t.Context(), f.call("a", 0), Waiter{Patient: patient.Load})
		f.Close()
		check.Equal(t, "at a stop", errors.Is(<-outcome, ErrClosed), true)
	})
}

func TestProgressRepeatsAndRisesBelowZero(t *testing.T) {
	run(t, func(t *testing.T, f fixture) {
		count, last := 0, -2.0
		outcome := f.hold(t.Context(), f.call("a", 0), Waiter{
			Patient: func() bool { return true },
			Progress: func(params mcp.Raw) {
				value := must.Decode[struct{ Progress float64 }](string(params)).Progress
				if value <= last || value >= 0 {
					t.Errorf("%v follows %v", value, last)
				}
				count, last = count+1, value
			},
		})
		time.Sleep(23 * time.Hour)
		synctest.Wait()
		f.allowFirst()
		check.Equal(t, "the outcome", <-outcome, nil)
		check.Equal(t, "notices", count, int(23*time.Hour/progressInterval)+2)
	})
}

func TestADecisionIsKeptIfTheClientLeavesOrReturnsWhileItIsWritten(t *testing.T) {
	run(t, func(t *testing.T, f fixture) {
		during := func(event func()) {
			f.disk.write = func() error {
				f.disk.write = func() error { return nil }
				event()
				synctest.Wait()
				return nil
			}
		}
		ctx, cancel := context.WithCancel(t.Context())
		outcome := f.hold(ctx, f.call("a", 0), Waiter{})
		during(cancel)
		f.allowFirst()
		check.Equal(t, "the call that left", <-outcome, context.Canceled)
		check.Equal(t, "its repeat", <-f.hold(t.Context(), f.call("a", 0), Waiter{}), nil)

		f.leave(f.call("a", 0))
		var second chan error
		during(func() {
			outcome = f.hold(t.Context(), f.call("a", 0), Waiter{})
			second = f.hold(t.Context(), f.call("a", 0), Waiter{})
		})
		f.allowFirst()
		check.Equal(t, "the call that returned", <-outcome, nil)
		check.Equal(t, "its twin", fault.CodeOf(<-second), fault.NotApproved)
	})
}

// announced is an event.Sink that keeps the ids of the requests.
type announced []string

func (*announced) Wants(string) bool { return true }

func (a *announced) Accept(events []event.Event) {
	for _, e := range events {
		*a = append(*a, e.Details["id"])
	}
}

func TestEachListedRequestIsAnnouncedOnce(t *testing.T) {
	run(t, func(t *testing.T, f fixture) {
		var got announced
		f.Events = event.NewBus(zerolog.Nop())
		f.Events.Connect(&got)
		waiting, left := f.call("a", 0), f.call("a", 1)
		ctx, leave := context.WithCancel(t.Context())
		outcome := f.hold(ctx, waiting, Waiter{})
		leave()
		<-outcome
		f.leave(left)
		f.leave(left)
		f.hold(t.Context(), waiting, Waiter{})
		f.hold(t.Context(), left, Waiter{})
		list := f.List()

		must.Get(f.AllowTool(f.owner, list[0].ID))
		check.Equal(t, "a call that an allowance covers", f.Hold(t.Context(), waiting, Waiter{}), nil)
		f.leave(left)
		f.Events.Flush()
		check.Equal(t, "announced", fmt.Sprint(got), fmt.Sprint([]string{list[0].ID, list[1].ID}))
	})
}

func TestAUseThatCannotBeRecordedRunsNothing(t *testing.T) {
	run(t, func(t *testing.T, f fixture) {
		f.leave(f.call("a", 0))
		id := must.Get(f.AllowTool(f.owner, f.List()[0].ID)).ID
		f.disk.write = func() error { return errors.New("full") }
		check.Contains(t, fmt.Sprint(f.Hold(t.Context(), f.call("a", 1), Waiter{})), "audit log", "did not run")
		must.Get(f.Revoke(f.owner, id))
		check.Equal(t, "allowances", len(f.Allowances()), 0)
	})
}

func TestAChangeToANodeIsNotAllowedForAnHour(t *testing.T) {
	run(t, func(t *testing.T, f fixture) {
		change := f.call("a", 0)
		change.Runtime = true
		f.leave(change)
		_, err := f.AllowTool(f.owner, f.List()[0].ID)
		check.Equal(t, "the refusal", fault.CodeOf(err), fault.InvalidArgument)
		f.leave(f.call("a", 0)) // a tool of the same name
		must.Get(f.AllowTool(f.owner, f.List()[1].ID))
		check.Equal(t, "the change still needs a decision", f.List()[0].Runtime, true)
	})
}

func TestNoCallRunsMoreOftenThanItWasAllowed(t *testing.T) {
	run(t, func(t *testing.T, f fixture) {
		random := rand.New(rand.NewPCG(1, 2))
		var credit [4]atomic.Int32
		var runs atomic.Int32
		cancels := []context.CancelFunc{func() {}}
		for step := range 3000 {
			switch list := f.List(); random.IntN(4) {
			case 0:
				n := random.IntN(len(credit))
				ctx, cancel := context.WithCancel(t.Context())
				cancels = append(cancels, cancel)
				go func() {
					if f.Hold(ctx, f.call("a", n), Waiter{}) == nil && runs.Add(1) > 0 && credit[n].Add(-1) < 0 {
						t.Errorf("the call of step %d ran without a decision", step)
					}
				}()
			case 1:
				cancels[max(len(cancels)-1-random.IntN(3), 0)]()
			case 2:
				if len(list) > 0 {
					call := list[random.IntN(len(list))]
					n := must.Decode[struct{ N int }](string(call.Arguments)).N
					credit[n].Add(1)
					must.Get(f.Decide(f.owner, call.ID, true))
				}
			case 3:
				time.Sleep(time.Duration(random.IntN(20)) * time.Second)
			}
			synctest.Wait()
			if marked := len(f.List()) - f.Waiting(); marked > len(credit) {
				t.Fatalf("%d marked requests after step %d", marked, step)
			}
		}
		check.Equal(t, "calls ran", runs.Load() > 100, true)
	})
}

func TestCallsAreIdenticalByValue(t *testing.T) {
	// The spellings in one row are the same value, and no two rows are.
	rows := [][]string{
		{`{"a":1,"b":[true,null]}`, ` { "b" : [ true, null ], "\u0061": 1.0 }`},
		{`{"a":1,"b":[null,true]}`}, {`{"a":"1","b":[true,null]}`}, {`{"a":1,"b":["true",null]}`},
		{`100`, `1e2`, `1.00E+2`, `0.1e3`, `1000e-1`}, {`-100`, `-1e2`}, {`10`}, {`0`, `-0.0`, `0e5`},
		{`9007199254740992`}, {`9007199254740993`}, {`1e99999999999`}, {`1e99999999998`},
		{`{"a":1,"a":2}`}, {`{"a":2,"a":1}`}, {`{"a":2}`}, {`{"a_b":1,"AB":2}`}, {`{"AB":2,"a_b":1}`},
		{`"é/😀"`, `"\u00e9\/\ud83d\ude00"`}, {`"\ud800"`}, {`"\ud801"`}, {`"\ufffd"`},
		{`[[],1]`}, {`[[1]]`}, {`["a","b"]`}, {`["ab"]`}, {`{}`}, {`[]`}, {``},
	}
	seen := map[digest]int{}
	for i, row := range rows {
		for _, spelling := range row {
			seen[digestOf(mcp.Raw(spelling))] = i
		}
		check.Equal(t, "values up to "+row[0], len(seen), i+1)
	}

	of := func(extra, state string) identity {
		id, _ := identify(&Call{Extra: mcp.Raw(extra), State: mcp.Raw(state)})
		return id
	}
	large := `{"_meta":{"a":"` + strings.Repeat("x", maxMeta)
	check.Equal(t, "another _meta", of(`{"_meta":{"a":1}}`, "") == of("", ""), true)
	check.Equal(t, "another large _meta", of(large+`1"}}`, "") == of(large+`2"}}`, ""), false)
	check.Equal(t, "other answers", of(`{"inputResponses":{"a":1}}`, "") == of(`{"inputResponses":{}}`, ""), false)
	check.Equal(t, "another question", of("", `"a"`) == of("", `"b"`), false)
}

func TestLegibleEscapesWhatCouldHideText(t *testing.T) {
	got := Legible(mcp.Raw("{\n\"path\": \"é\u202e\u200b\"}"))
	if want := `{"path":"é\u202e\u200b"}`; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}
