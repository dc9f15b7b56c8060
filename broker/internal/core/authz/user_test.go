package authz

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
)

var (
	ownNode      = Node{ID: "own", UserID: "ada", Personal: true}
	sharedNode   = Node{ID: "shared", UserID: FirstUser, Tags: []string{"lab"}}
	othersNode   = Node{ID: "others", UserID: "bob", Personal: true, Tags: []string{"lab"}}
	sampledNodes = []Node{ownNode, sharedNode, othersNode, {ID: "lent", UserID: "ada"}, {ID: "far", UserID: "bob"}}
	sampledTools = toolsOf([]string{"s"}, "read", "read_more", "wipe")
)

func member(reach Reach) User { return User{ID: "ada", Role: Member, Reach: reach} }

func some(random *rand.Rand, choices ...string) []string {
	return slices.DeleteFunc(choices, func(string) bool { return random.IntN(3) > 0 })
}

func sampledSpec(random *rand.Rand) ScopeSpec {
	return ScopeSpec{
		Nodes:    some(random, "own", "shared", "others", "far", "tag:lab"),
		Tools:    some(random, "read*", "wipe", "*", "recall_*", "!read_more", "!recall_write", "!fleet_call"),
		ReadOnly: random.IntN(4) == 0, Approve: random.IntN(4) == 0,
		Permissions: some(random, "recall.read", "recall.write", "recall.admin"),
	}
}

// allowed lists all that a scope allows among the samples. The value says whether it is on one of ada's nodes.
func allowed(s Scope) map[string]bool {
	all := map[string]bool{}
	note := func(yes, own bool, what ...any) {
		if yes {
			all[fmt.Sprint(what...)] = own
		}
	}
	for _, node := range sampledNodes {
		own := node.UserID == "ada"
		note(s.AllowsNode(node), own, node.ID)
		note(s.AllowsOnNode(node, nil), own, node.ID, " any tool")
		for _, tool := range sampledTools {
			note(s.AllowsOnNode(node, &tool), own, node.ID, " ", tool.Name)
			note(s.AllowsNode(node) && s.On(node).AllowsShadowedTool(&tool), own, node.ID, " shadowed ", tool.Name)
		}
	}
	for _, level := range []Level{ReadAccess, WriteAccess} {
		for _, tool := range []string{"", "recall_read", "recall_write"} {
			note(s.PluginAccess("recall", tool) >= level, false, "recall/", tool, level)
		}
		note(s.PermittedAccess("recall") >= level, false, "permitted", level)
	}
	for _, permission := range []string{"recall.read", "recall.write", "recall.admin"} {
		note(s.covers(permission), false, permission)
	}
	note(!s.Excludes("fleet_call"), false, "fleet_call")
	return all
}

// excess returns something that narrow allows and wide does not, or "".
func excess(narrow, wide map[string]bool, exceptOwn bool) string {
	for what, own := range narrow {
		if _, has := wide[what]; !has && (!own || !exceptOwn) {
			return what
		}
	}
	return ""
}

func TestACredentialAllowsNoMoreThanItsScopeOrItsUsersReach(t *testing.T) {
	random := rand.New(rand.NewPCG(22, 1))
	asAdmin := User{ID: "ada", Role: Admin}
	for range 2000 {
		spec, reach := sampledSpec(random), Reach{ScopeSpec: sampledSpec(random), AllNodes: random.IntN(3) == 0}
		both := spec.Scope().Within(member(reach), false)
		got, byToken := allowed(both), allowed(spec.Scope().Within(asAdmin, false))
		byReach := allowed(reach.scope().Within(asAdmin, false))
		if what := excess(got, byToken, false) + excess(got, byReach, true); what != "" {
			t.Fatalf("%+v within %+v allows %s", spec, reach, what)
		}
		for what, own := range byToken {
			_, reached := byReach[what]
			if _, has := got[what]; !has && (own || reached) {
				t.Fatalf("%+v within %+v lacks %s", spec, reach, what)
			}
		}
		if both.AllowsNode(othersNode) || both.Approve != (spec.Approve || reach.Approve) {
			t.Fatalf("%+v within %+v reaches another's personal node, or has the wrong approval", spec, reach)
		}
	}
}

func TestNarrowingAReachNeverWidensACredential(t *testing.T) {
	random := rand.New(rand.NewPCG(22, 2))
	withoutFirst := func(list []string) []string { return list[min(1, len(list)):] }
	for range 500 {
		spec, wide := sampledSpec(random), Reach{ScopeSpec: sampledSpec(random), AllNodes: random.IntN(2) == 0}
		before := allowed(spec.Scope().Within(member(wide), false))
		for i, narrow := range []func(*Reach){
			func(r *Reach) { r.AllNodes = false },
			func(r *Reach) { r.Nodes = withoutFirst(r.Nodes) },
			func(r *Reach) { r.Permissions = withoutFirst(r.Permissions) },
			func(r *Reach) { r.ReadOnly = true },
			func(r *Reach) { r.Tools = append(slices.Clone(r.Tools), "!wipe") },
		} {
			reach := wide
			narrow(&reach)
			if what := excess(allowed(spec.Scope().Within(member(reach), false)), before, false); what != "" {
				t.Fatalf("narrowing %d of %+v gives %+v %s", i, wide, spec, what)
			}
		}
	}
}

func TestSomeUsersCredentialsAllowNothing(t *testing.T) {
	spec := ScopeSpec{Permissions: []string{"recall.write"}}
	for name, user := range map[string]User{
		"nobody":          {},
		"an auditor":      {ID: "ada", Role: Auditor, Reach: Reach{AllNodes: true}},
		"a disabled one":  {ID: "ada", Role: Admin, Disabled: true},
		"an unknown role": {ID: "ada", Role: "root"},
	} {
		scope := spec.Scope().Within(user, false)
		check.Equal(t, name, fmt.Sprint(allowed(scope), allowed(*scope.Private())), "map[] map[]")
	}
}

func TestANewMemberReachesOnlyWhatIsTheirs(t *testing.T) {
	spec := ScopeSpec{Permissions: []string{"notes.write"}}
	scope := spec.Scope().Within(member(Reach{}), false)
	for what, own := range allowed(scope) {
		if !own && what != "fleet_call" {
			t.Errorf("it allows %s", what)
		}
	}
	check.Equal(t, "their notes", scope.Private().PermittedAccess("notes"), WriteAccess)
	delegated := spec.Scope().Within(member(Reach{}), true)
	check.Equal(t, "their notes, if delegated", delegated.Private().PluginAccess("notes", "note"), NoAccess)
}

func TestOnlyAdminsAndItsUserRunANode(t *testing.T) {
	ada, admin := FullScope().Within(member(Reach{AllNodes: true}), false), User{ID: "eve", Role: Admin}
	eve := FullScope().Within(admin, false)
	check.Equal(t, "ada on hers, ada on a shared one, eve on it",
		fmt.Sprint(ada.RunsNode(ownNode), ada.RunsNode(sharedNode), eve.RunsNode(sharedNode)), "true false true")
}

func TestAScopeForNobodyReachesNoPersonalNodeUnlessItIsForThatOne(t *testing.T) {
	var anyTool *catalog.Tool
	for _, node := range sampledNodes {
		check.Equal(t, "a plugin on "+node.ID, new(FullScope()).AllowsOnNode(node, anyTool), !node.Personal)
		callback := OnlyNode(ownNode)
		check.Equal(t, "a callback on "+node.ID, callback.AllowsOnNode(node, anyTool), node.ID == ownNode.ID)
	}
}
