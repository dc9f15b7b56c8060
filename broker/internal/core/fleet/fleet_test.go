package fleet_test

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/testbed/fleettest"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// fakeLink records why it was dropped.
type fakeLink struct {
	fleet.Link
	drops []fault.Code
}

func (l *fakeLink) Drop(reason *fault.Error) { l.drops = append(l.drops, reason.Code) }
func (l *fakeLink) Status() fleet.Status     { return fleet.Status{} }

func newFleet(t *testing.T) *fleettest.Fleet {
	return fleettest.New(t, func(*fleet.Node) fleet.Link { return &fakeLink{} })
}

func expectCode(t *testing.T, what string, err error, code fault.Code) {
	t.Helper()
	if !fault.Is(err, code) {
		t.Fatalf("%s: got %v, want %s", what, err, code)
	}
}

func apply(t *testing.T, f *fleettest.Fleet, node *fleet.Node, change fleet.Change) {
	t.Helper()
	if err := node.Apply(f.Owner, change); err != nil {
		t.Fatal(err)
	}
}

func TestACodePairsOneNodeHoweverManyTry(t *testing.T) {
	f := newFleet(t)
	code := f.NewCode()
	var paired, refused atomic.Int32
	var attempts sync.WaitGroup
	for i := range 8 {
		attempts.Go(func() {
			_, _, err := f.Pair(wire.PairRequest{Code: code, Name: "n", DeviceID: fmt.Sprint("device_", i)})
			if err == nil {
				paired.Add(1)
			} else if fault.Is(err, fault.PairingCodeInvalid) {
				refused.Add(1)
			}
		})
	}
	attempts.Wait()
	if paired.Load() != 1 || refused.Load() != 7 || f.Len() != 1 {
		t.Fatalf("%d were paired and %d refused, and the fleet has %d", paired.Load(), refused.Load(), f.Len())
	}
}

func TestARefusedPairingLeavesItsCodeUnspent(t *testing.T) {
	f := newFleet(t)
	existing, _ := f.Add("existing", "")
	code := f.NewCode()
	for want, requests := range map[fault.Code][]wire.PairRequest{
		fault.InvalidArgument: {
			{Name: "n", DeviceID: "device_1"},
			{Code: code, Name: "n", DeviceID: "short"},
			{Code: code, Name: "", DeviceID: "device_1"},
			{Code: code, Name: "n", DeviceID: "device_1", Kind: "toaster"},
		},
		fault.Conflict:           {{Code: code, Name: "n", DeviceID: existing.DeviceID()}},
		fault.PairingCodeInvalid: {{Code: code + "x", Name: "n", DeviceID: "device_1"}},
	} {
		for _, request := range requests {
			_, _, err := f.Pair(request)
			expectCode(t, fmt.Sprint(request), err, want)
		}
	}
	if _, _, err := f.Pair(wire.PairRequest{Code: " " + code + "\n", Name: "n", DeviceID: "device_1"}); err != nil {
		t.Fatal(err)
	}
}

func TestAnExpiredCodePairsNothing(t *testing.T) {
	f := newFleet(t)
	f.Options.PairingTTL = -time.Second
	f.Reopen()
	_, _, err := f.Pair(wire.PairRequest{Code: f.NewCode(), Name: "n", DeviceID: "device_1"})
	expectCode(t, "pairing", err, fault.PairingCodeInvalid)
}

func TestOnlyANodeThatCallsBackGetsPermissions(t *testing.T) {
	f := newFleet(t)
	for kind, want := range map[string][]string{"": {"recall.read"}, wire.NodeKind: nil} {
		request := wire.PairRequest{Code: f.NewCode("recall.read"), Name: "n", DeviceID: "device_1" + kind, Kind: kind}
		node, _, err := f.Pair(request)
		if err != nil || !slices.Equal(node.Record().Permissions, want) {
			t.Fatalf("a node of the kind %q has %v: %v", kind, node.Record().Permissions, err)
		}
	}
	node, _ := f.Add("other", wire.NodeKind)
	expectCode(t, "allow", node.Apply(f.Owner, fleet.Change{Allow: []string{"recall.read"}}), fault.InvalidArgument)
}

func TestNamesAreUniqueInAnyLetterCase(t *testing.T) {
	f := newFleet(t)
	first, _ := f.Add("Laptop", "")
	second, _ := f.Add("laptop", "")
	if name := second.Record().Name; name != "laptop-2" {
		t.Fatalf("the second is named %q", name)
	}
	expectCode(t, "rename", second.Apply(f.Owner, fleet.Change{Name: new("LAPTOP")}), fault.Conflict)
	apply(t, f, first, fleet.Change{Name: new("work")})
	apply(t, f, second, fleet.Change{Name: new("LAPTOP")})
	if found, _ := f.Find(" laptop "); found != second || !slices.Equal(f.Nodes(), []*fleet.Node{second, first}) {
		t.Fatalf("the name finds %v, among %v", found, f.Nodes())
	}

	long := strings.Repeat("x", authn.MaxName)
	f.Add(long, "")
	if node, _ := f.Add(long, ""); node.Record().Name != long[2:]+"-2" {
		t.Fatalf("the second long name is %q", node.Record().Name)
	}
}

func TestAChangeAppliesWhollyOrNotAtAll(t *testing.T) {
	f := newFleet(t)
	node, _ := f.Add("n", "")
	apply(t, f, node, fleet.Change{AddTags: []string{"Tag:GPU", "home", "gpu", "old"}, RemoveTags: []string{"old"}})
	revision := f.Revision()
	err := node.Apply(f.Owner, fleet.Change{Name: new("other"), AddTags: []string{"fine", "not fine"}})
	expectCode(t, "a bad tag", err, fault.InvalidArgument)
	if f.Revision() != revision {
		t.Error("the revision rose")
	}
	f.Reopen()
	if tags := must.Get(f.Find("n")).Record().Tags; !slices.Equal(tags, []string{"gpu", "home"}) {
		t.Errorf("the tags are %v", tags)
	}
	if got := must.Get(
		fleet.Selectors([]string{"N", "TAG:GPU"}, f.Find),
	); !slices.Equal(
		got,
		[]string{node.ID, "tag:gpu"},
	) {
		t.Errorf("the selectors are %v", got)
	}
}

func TestDisablingAndRemovingDropTheLink(t *testing.T) {
	f := newFleet(t)
	node, token := f.Add("n", wire.NodeKind)
	apply(t, f, node, fleet.Change{Enabled: new(false)})
	apply(t, f, node, fleet.Change{Enabled: new(true)})
	if found, _ := f.Authenticate(token); found != node || node.Refusal() != nil {
		t.Fatalf("the token finds %v, which is refused with %v", found, node.Refusal())
	}
	must.Do(node.Remove(f.Owner))
	drops := node.Link.(*fakeLink).drops
	if !slices.Equal(drops, []fault.Code{fault.NodeDisabled, fault.Unauthorized}) {
		t.Errorf("the link was dropped with %v", drops)
	}
	_, err := f.Authenticate(token)
	expectCode(t, "the token", err, fault.Unauthorized)
	expectCode(t, "a change", node.Apply(f.Owner, fleet.Change{Enabled: new(true)}), fault.UnknownNode)

	// Its link may still be ending, and must not write the node back.
	must.Do(node.SetExpected(true))
	must.Do(node.Announce(wire.Manifest{Version: "1"}))
	f.Reopen()
	if f.Len() != 0 {
		t.Error("the node is back after a restart")
	}
}

func TestAGrantEndsOnlyWhenItLosesSomething(t *testing.T) {
	f := newFleet(t)
	for name, c := range map[string]struct {
		change fleet.Change
		ends   bool
	}{
		"allow":    {fleet.Change{Allow: []string{"a.write"}}, false},
		"tag":      {fleet.Change{AddTags: []string{"home"}}, false},
		"regrant":  {fleet.Change{DisallowAll: true, Allow: []string{"a.read"}}, false},
		"disallow": {fleet.Change{Allow: []string{"a.read"}, Disallow: []string{"a.read"}}, true},
		"disable":  {fleet.Change{Enabled: new(false)}, true},
	} {
		node, _ := f.Add(name, "")
		apply(t, f, node, fleet.Change{Allow: []string{"a.read"}})
		_, grant := node.Grant()
		apply(t, f, node, c.change)
		if ended := grant.Err() != nil; ended != c.ends {
			t.Errorf("%s: the grant ended: %v", name, ended)
		}
	}
}

func TestAServerKeepsItsToolsUntilItListsOthers(t *testing.T) {
	f := newFleet(t)
	f.Add("n", wire.NodeKind)
	announce := func(status string, tools []mcp.Raw) (names []string, revised bool) {
		f.Reopen()
		node := must.Get(f.Find("n"))
		revision := f.Revision()
		server := wire.Server{Name: "app", Status: status, Tools: tools}
		must.Do(node.Announce(wire.Manifest{Servers: []wire.Server{server}}))
		return node.Info().Tools, f.Revision() != revision
	}
	echo := []mcp.Raw{mcp.Raw(`{"name":"echo","inputSchema":{"type":"object"}}`)}
	announce(wire.ServerReady, echo)
	if names, revised := announce(wire.ServerReady, echo); len(names) != 1 || revised {
		t.Errorf("the same manifest gives %v, and a new revision: %v", names, revised)
	}
	if names, _ := announce(wire.ServerStarting, nil); !slices.Equal(names, []string{"echo"}) {
		t.Errorf("a server that is starting has %v", names)
	}
	if names, revised := announce(wire.ServerReady, []mcp.Raw{}); len(names) != 0 || !revised {
		t.Errorf("an empty list gives %v, and a new revision: %v", names, revised)
	}
}
