package approval

import (
	"testing"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/platform/store/storetest"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// tokensOf returns a function that makes a call with a new credential of a member.
func (f fixture) tokensOf(userID string) func() Call {
	registry := must.Get(authn.Open(storetest.New(f.t), f.Audit, ""))
	registry.SetUser(authz.User{ID: userID, Name: userID, Role: authz.Member})
	return func() Call {
		call := f.call(authn.NewID("token_"), 0)
		registry.Attach(call.Caller, authn.Holder{UserID: userID})
		return call
	}
}

func TestManyTokensOfOneUserLeaveRoomForAnother(t *testing.T) {
	run(t, func(t *testing.T, f fixture) {
		greedy, other := f.tokensOf("user_greedy"), f.tokensOf("user_other")
		for range 5 * maxCalls {
			f.hold(t.Context(), greedy(), Waiter{})
		}
		check.Equal(t, "the first user's calls", f.Waiting(), 2*maxCalls)
		call := other()
		for range maxCalls {
			f.hold(t.Context(), call, Waiter{})
		}
		check.Equal(t, "with the other's", f.Waiting(), 3*maxCalls)
	})
}

func TestAUsersAllowancesEndOnlyTheirOwn(t *testing.T) {
	run(t, func(t *testing.T, f fixture) {
		greedy := f.tokensOf("user_greedy")
		f.leave(f.tokensOf("user_other")())
		f.allowFirst()
		for range maxAllowances + 5 {
			f.leave(greedy())
			f.allowFirst()
		}
		check.Equal(t, "allowances", len(f.Allowances()), maxAllowances+1)
		check.Equal(t, "the oldest", f.Allowances()[0].User, "user_other")
	})
}
