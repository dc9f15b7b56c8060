package people

import (
	"fmt"
	"net/http"
	"sync"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestWhatAnAdminMadeForOthersEndsWithTheirRights(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	eve := b.NewUser("eve", authz.Admin)
	token := eve.NewToken(admin.TokenRequest{Name: "made-by-eve", User: "admin"})
	var code admin.Pairing
	eve.Manage(http.MethodPost, "/v1/pairing-codes", `{"user":"admin"}`, &code)
	for _, change := range []admin.UserChange{{Role: authz.Member}, {Role: authz.Auditor}, {Disabled: new(true)}} {
		b.EditUser("eve", change)
		for range 2 {
			check.Equal(t, "the token after "+must.Encode(change), b.Accepts(token.Token), false)
			check.Contains(t, token.Call("agentdock_context", "{}").Body, "no longer an admin")
			check.Equal(t, "the code after "+must.Encode(change),
				b.Do(http.MethodPost, "/v1/nodes/pair", testbed.PairRequest(code.Code, "n")).Status, 401)
			b.EditUser("admin", admin.UserChange{Disabled: new(false)})
			check.Equal(t, "the token after an edit of its user", b.Accepts(token.Token), false)
			b.Restart()
		}
		b.EditUser("eve", admin.UserChange{Role: authz.Admin, Disabled: new(false)})
		check.Equal(t, "the token when she is back", b.Accepts(token.Token), true)
		b.Restart()
		check.Equal(t, "and after a restart", b.Accepts(token.Token), true)
	}
	b.Manage(http.MethodDelete, "/v1/users/eve", nil, nil)
	for range 2 {
		var list struct{ Tokens []struct{ Name string } }
		b.Manage(http.MethodGet, "/v1/tokens", nil, &list)
		check.Lacks(t, fmt.Sprint(list), "made-by-eve")
		check.Equal(t, "the token after her removal", b.Accepts(token.Token), false)
		b.Restart()
	}
}

func TestTheHostNeverActsAsAnAdminWhoHasNotJoined(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.Invite("only invited", authz.Admin)
	b.NewUser("ada", authz.Admin)
	b.Manage(http.MethodDelete, "/v1/users/admin", nil, nil)
	var me user.Info
	b.Manage(http.MethodGet, "/v1/me", nil, &me)
	check.Equal(t, "the host's user", me.Name, "ada")
}

// Each kind of request takes the locks of the accounts, the credentials and the fleet in its own way.
func TestNothingOutlivesAUserWhoIsRemovedWhileBusy(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	for round := range 3 {
		name := fmt.Sprint("ada", round)
		ada := b.NewUser(name, authz.Member)
		var busy sync.WaitGroup
		removed, halfway := make(chan struct{}), make(chan struct{}, 3)
		repeat := func(step func(n string)) {
			busy.Go(func() {
				for n := 0; ; n++ {
					if step(fmt.Sprint(name, "-", n)); n == 4+round {
						halfway <- struct{}{}
					}
					select {
					case <-removed:
						return
					default:
					}
				}
			})
		}
		// Each of these is refused while she is disabled, and once she is gone.
		repeat(func(n string) {
			_ = b.TryManage(http.MethodPost, "/v1/tokens", admin.TokenRequest{Name: n, User: name}, nil)
		})
		repeat(func(n string) {
			var code admin.Pairing
			_ = b.TryManage(http.MethodPost, "/v1/pairing-codes", map[string]string{"user": name}, &code)
			b.Do(http.MethodPost, "/v1/nodes/pair", testbed.PairRequest(code.Code, n))
		})
		repeat(func(string) {
			for _, disabled := range []bool{true, false, false, false} {
				_ = b.TryManage(http.MethodPatch, "/v1/users/"+name, admin.UserChange{Disabled: &disabled}, nil)
			}
		})
		for range cap(halfway) {
			check.Receive(t, halfway)
		}
		err := b.TryManage(http.MethodDelete, "/v1/users/"+name, nil, nil)
		close(removed)
		busy.Wait()
		must.Do(err)
		for range 2 {
			var left struct {
				Nodes  []fleet.Info
				Tokens []map[string]any
			}
			b.Manage(http.MethodGet, "/v1/nodes", nil, &left)
			b.Manage(http.MethodGet, "/v1/tokens", nil, &left)
			check.Contains(t, must.Encode(left), authz.FirstUser)
			check.Lacks(t, must.Encode(left), ada.ID, name)
			b.Restart()
		}
	}
}
