package fleet_test

import (
	"context"
	"crypto/rand"
	"fmt"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/fleettest"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// person is a user who is signed in.
type person struct {
	f *fleettest.Fleet
	*authn.Principal
}

func newPerson(f *fleettest.Fleet, name string, role authz.Role) person {
	f.Credentials.SetUser(authz.User{ID: "user_" + name, Name: name, Role: role})
	signIn := authn.NewPrincipal(context.Background(), authn.Owner, name, name, authz.FullScope())
	return person{f, f.Credentials.Attach(signIn, authn.Holder{UserID: "user_" + name})}
}

func (p person) code() (string, error) {
	code, _, err := p.f.NewPairingCode(p.Principal, p.User(), nil)
	return code, err
}

func pairWith(f *fleettest.Fleet, code, name string) (*fleet.Node, error) {
	node, _, err := f.Pair(wire.PairRequest{Code: code, Name: name, DeviceID: rand.Text()})
	return node, err
}

func (p person) pair(name string) *fleet.Node {
	return must.Get(pairWith(p.f, must.Get(p.code()), name))
}

func (p person) setDisabled(disabled bool) {
	user := p.User()
	user.Disabled = disabled
	p.f.Credentials.SetUser(user)
}

func TestAPersonalNodeHoldsItsNameOnlyForItsUser(t *testing.T) {
	f := newFleet(t)
	ada, bob := newPerson(f, "ada", authz.Member), newPerson(f, "bob", authz.Member)
	adas := ada.pair("pi")
	check.Equal(t, "an admin's pi", must.Get(f.FindAs(f.Owner.Actor(), "PI")), adas)
	_, err := f.FindAs(bob.Actor(), "pi")
	expectCode(t, "bob's pi", err, fault.UnknownNode)
	bobs := bob.pair("pi")
	_, err = f.FindAs(f.Owner.Actor(), "pi")
	expectCode(t, "an admin's pi of two", err, fault.Conflict)
	shared, _ := f.Add("pi", "")
	check.Equal(t, "the labels", fmt.Sprint(adas.Label(), " ", bobs.Label(), " ", shared.Label()), "ada/pi bob/pi pi")
	f.Reopen()
	for user, want := range map[string]*fleet.Node{"user_ada": adas, "user_bob": bobs, authz.FirstUser: shared} {
		check.Equal(t, user+"'s pi", must.Get(f.FindFor(user, "pi")).ID, want.ID)
	}
	f.Add("nas", "")
	check.Equal(t, "the name of a shared node beyond the reach", bob.pair("NAS").Record().Name, "NAS")
	user := ada.User()
	user.Reach.AllNodes = true
	f.Credentials.SetUser(user)
	second := ada.pair("NAS")
	check.Equal(t, "a shared node's name at pairing", second.Record().Name, "NAS-2")
	expectCode(t, "and by a rename", second.Apply(ada.Principal, fleet.Change{Name: new("nas")}), fault.Conflict)
	adas = must.Get(f.Find(adas.ID))
	expectCode(t, "sharing a second pi", adas.Apply(f.Owner, fleet.Change{Shared: new(true)}), fault.Conflict)
	apply(t, f, adas, fleet.Change{Shared: new(true), Name: new("adas-pi")})
	check.Equal(t, "its holder", adas.Record().Holder, authn.Holder{UserID: "user_ada", MadeBy: authz.FirstUser})
}

func TestAPrivateNodeRenamesNoToolOfAMember(t *testing.T) {
	f := newFleet(t)
	f.SetPerUserPlugins([]string{"notes"})
	ada := newPerson(f, "ada", authz.Member)
	user := ada.User()
	user.Reach.AllNodes = true
	f.Credentials.SetUser(user)
	offerWipe := func(node *fleet.Node, server string) string {
		wipe := mcp.Raw(`{"name":"wipe","inputSchema":{"type":"object"}}`)
		must.Do(node.Announce(wire.Manifest{
			Servers: []wire.Server{{Name: server, Status: wire.ServerReady, Tools: []mcp.Raw{wipe}}},
		}))
		return node.ID
	}
	dock := offerWipe(must.Get(pairWith(f, f.NewCode("notes.private"), "dock")), "theirs")
	own := offerWipe(ada.pair("pi"), "mine")
	tools := func() string { return fmt.Sprint(must.Get(f.Find(own)).Info().Tools) }
	check.Equal(t, "at first", tools(), "[wipe]")
	f.Reopen()
	f.SetPerUserPlugins([]string{"notes"})
	check.Equal(t, "after a restart", tools(), "[wipe]")
	apply(t, f, must.Get(f.Find(dock)), fleet.Change{Disallow: []string{"notes.private"}})
	check.Equal(t, "once she reaches it", tools(), "[mine_wipe]")
}

func TestAMemberChangesNothingThatOthersRelyOn(t *testing.T) {
	f := newFleet(t)
	ada, bob := newPerson(f, "ada", authz.Member), newPerson(f, "bob", authz.Member)
	node := ada.pair("pi")
	on, off := fleet.Change{Enabled: new(true)}, fleet.Change{Enabled: new(false)}
	for i, step := range []struct {
		by      *authn.Principal
		change  fleet.Change
		allowed bool
	}{
		{ada.Principal, fleet.Change{Name: new("a"), Description: new("a")}, true},
		{bob.Principal, off, false},
		{ada.Principal, fleet.Change{AddTags: []string{"prod"}}, false},
		{ada.Principal, fleet.Change{Shared: new(true)}, false},
		{f.Owner, fleet.Change{Shared: new(true)}, true},
		{ada.Principal, fleet.Change{Name: new("b")}, false},
		{ada.Principal, fleet.Change{Description: new("b")}, false},
		{ada.Principal, off, true},
		{ada.Principal, on, true},
		{f.Owner, off, true},
		{ada.Principal, off, true},
		{ada.Principal, on, false},
	} {
		check.Equal(t, fmt.Sprint("step ", i), node.Apply(step.by, step.change) == nil, step.allowed)
	}
	expectCode(t, "bob's removal", node.Remove(bob.Principal), fault.Forbidden)
}

func TestDisablingAUserSuspendsTheirNodesAndCodes(t *testing.T) {
	f := newFleet(t)
	ada, eve := newPerson(f, "ada", authz.Member), newPerson(f, "eve", authz.Admin)
	adas, eves, code := ada.pair("a"), eve.pair("e"), must.Get(ada.code())
	forOther, _, _ := f.NewPairingCode(eve.Principal, f.Owner.User(), nil)
	_, granted := adas.Grant()
	ada.setDisabled(true)
	eve.setDisabled(true)
	check.Equal(
		t,
		"the drops",
		fmt.Sprint(adas.Link.(*fakeLink).drops, eves.Link.(*fakeLink).drops),
		"[NODE_DISABLED] []",
	)
	check.Equal(t, "its call-backs", granted.Err(), context.Canceled)
	for _, code := range []string{code, forOther} {
		_, err := pairWith(f, code, "late")
		expectCode(t, "an open code", err, fault.PairingCodeInvalid)
	}
	apply(t, f, adas, fleet.Change{Name: new("b")}) // which must not store it as disabled
	f.Reopen()
	adas = must.Get(f.Find(adas.ID))
	expectCode(t, "after a restart", adas.Refusal(), fault.NodeDisabled)
	ada.setDisabled(false)
	check.Equal(t, "after enabling", adas.Refusal() == nil && adas.Record().Enabled, true)
	must.Get(pairWith(f, code, "late"))
}

func TestARemovedUsersNodesGoOrPassOn(t *testing.T) {
	f := newFleet(t)
	ada := newPerson(f, "ada", authz.Member)
	personal, shared, code := ada.pair("a"), ada.pair("s"), must.Get(ada.code())
	apply(t, f, shared, fleet.Change{Shared: new(true), Allow: []string{"recall.write"}})
	ada.setDisabled(true)
	for range 2 {
		must.Do(f.RemoveUser(f.Owner, "user_ada", authz.FirstUser))
	}
	expectCode(t, "the personal node", personal.Refusal(), fault.Unauthorized)
	f.Reopen()
	record := f.Nodes()[0].Record()
	check.Equal(t, "what is left", fmt.Sprint(f.Len(), record.Holder, record.Enabled, record.Permissions),
		"1 {user_first user_ada} true []")
	ada.setDisabled(false)
	_, err := pairWith(f, code, "late")
	expectCode(t, "her code", err, fault.PairingCodeInvalid)
}

func TestEachMemberHasBoundsOfTheirOwn(t *testing.T) {
	f := newFleet(t)
	ada, bob := newPerson(f, "ada", authz.Member), newPerson(f, "bob", authz.Member)
	var codes []string
	for range 50 {
		codes = append(codes, must.Get(ada.code()))
	}
	_, err := ada.code()
	expectCode(t, "another code", err, fault.RateLimited)
	bob.pair("b")
	for _, code := range codes {
		must.Get(pairWith(f, code, "a"))
	}
	_, err = pairWith(f, must.Get(ada.code()), "a")
	expectCode(t, "another node", err, fault.Conflict)
	bob.pair("c")
}

func TestAUsersNodesAndRevisionLeaveOtherUsersOut(t *testing.T) {
	f := newFleet(t)
	ada, bob := newPerson(f, "ada", authz.Member), newPerson(f, "bob", authz.Member)
	for _, name := range []string{"e", "B", "c"} {
		ada.pair(name)
	}
	for _, name := range []string{"D", "a", "c", "f"} {
		f.Add(name, "")
	}
	before := f.RevisionFor("user_ada")
	bobs := bob.pair("b")
	check.Equal(t, "ada's revision beside bob's node", f.RevisionFor("user_ada"), before)
	var labels []string
	for _, node := range f.NodesFor("user_ada") {
		labels = append(labels, node.Label())
	}
	check.Equal(t, "ada's nodes", fmt.Sprint(labels), "[a ada/B c ada/c D ada/e f]")
	for i, shared := range []bool{true, false} {
		before = f.RevisionFor("user_ada")
		apply(t, f, bobs, fleet.Change{Shared: new(shared)})
		check.Equal(t, "her revision has risen", f.RevisionFor("user_ada") > before, true)
		check.Equal(t, "her nodes", len(f.NodesFor("user_ada")), 8-i)
	}
}
