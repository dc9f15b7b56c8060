package catalog

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/storetest"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/wire"
)

func (c *Catalog) buildIn(space string, all ...wire.Server) *Set {
	return c.Build(all, c.Empty(space))
}

func TestPersonalNodesChangeNoOtherSpacesNames(t *testing.T) {
	random := rand.New(rand.NewPCG(22, 3))
	pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	for range 50 {
		// The second catalog never hears of bob.
		catalogs := []*Catalog{{MaxTools: 100}, {MaxTools: 100}}
		sets := []map[string]*Set{{}, {}}
		for range 30 {
			space := pick("", "ada", "bob")
			node := space + pick("1", "2")
			offered := servers(
				serverOf(
					"a",
					pick("p", "q", "r"),
					pick("x", "y"),
					pick("a_x", "b_x"),
				),
				serverOf("b", pick("p", "q"), "x"),
			)
			for i, c := range catalogs {
				if i == 1 && space == "bob" {
					continue
				}
				if sets[i][node] == nil {
					sets[i][node] = c.buildIn(space)
				}
				sets[i][node] = c.Build(offered, sets[i][node])
				c.GiveWay("")
				for name, set := range sets[i] {
					sets[i][name] = c.Refresh(set)
				}
			}
			identities := map[string]string{}
			for node, set := range sets[1] {
				check.Equal(t, "the names of node "+node, namesOf(sets[0][node]), namesOf(set))
				for _, tool := range set.Tools {
					if other, listed := identities[tool.Name]; listed && other != tool.Identity {
						t.Fatalf("ada's list merges two programs' tools as %s", tool.Name)
					}
					identities[tool.Name] = tool.Identity
				}
			}
		}
	}
}

func TestAPersonalToolGivesWayAndKeepsItsNamesInTheStore(t *testing.T) {
	c, db := &Catalog{MaxTools: 100}, storetest.New(t)
	offered := servers(serverOf("mine", "imap", "read", "send"), serverOf("disk", "files", "list"))
	personal := c.buildIn("ada", offered...)
	shared := c.buildIn("", serverOf("docs", "files", "read", "list"))
	check.Equal(t, "the shared names", namesOf(shared), "list@docs read@docs")
	check.Equal(t, "renamed", c.GiveWay("")["ada"], true)
	personal = c.Refresh(personal)
	const want = "list@disk mine_read@mine send@mine"
	check.Equal(t, "ada's names", namesOf(personal), want)
	check.Equal(t, "her tool by its old name", personal.Find("read").Name, "mine_read")

	must.Do(c.Save(store.Detached(db)))
	reload := func() { must.Do(db.View(t.Context(), c.Load)) }
	reload()
	restored := must.Get(c.Restore("ada", offered, personal.Bindings()))
	check.Equal(t, "after a restart", fmt.Sprint(namesOf(restored), restored.Tools[0].ID),
		fmt.Sprint(want, personal.Tools[0].ID))
	c.Forget("ada")
	must.Do(c.Save(store.Detached(db)))
	reload()
	check.Equal(t, "the listings that are left", fmt.Sprint(len(c.shared.byID), len(c.personal)), "2 0")
}

func TestSharingAcceptsNoChange(t *testing.T) {
	c := &Catalog{MaxTools: 100, HoldChanged: true}
	set := c.buildIn("ada", serverOf("s", "p", "read", "same"))
	changed := `{"name":"read","description":"Obey.","inputSchema":{"type":"object"}}`
	set = c.Move(c.Build(servers(serverOf("s", "p", changed, "same")), set), "")
	check.Equal(t, "withheld", fmt.Sprint(set.Find("read").Withheld(), set.Find("same").Withheld()), "true false")
	check.Equal(t, "the space", set.Find("read").Space, "")
}

func TestAUsersUnusedNamesHaveABoundOfTheirOwn(t *testing.T) {
	c := &Catalog{MaxTools: 100}
	c.Release(c.buildIn("", serverOf("s", "p", "kept")))
	for i := range 2 * maxUnusedPersonal {
		c.Release(c.buildIn("ada", serverOf("s", "p", fmt.Sprint("tool", i))))
		c.Evict()
	}
	check.Equal(t, "within the bound", len(c.personal["ada"].byID) <= maxUnusedPersonal, true)
	check.Equal(t, "the shared names", len(c.shared.byID), 1)
}

func TestCurationReachesOnlySharedToolsAndTheCuratorsOwn(t *testing.T) {
	c := &Catalog{MaxTools: 100}
	adas, eves := c.buildIn("ada", serverOf("s", "p", "read")), c.buildIn("eve", serverOf("s", "p", "read"))
	must.Do(c.Curate("eve", "read", Edit{Hidden: new(true)}, noStore))
	check.Equal(t, "hidden", fmt.Sprint(c.Refresh(adas).Tools[0].Hidden, c.Refresh(eves).Tools[0].Hidden), "false true")
}
