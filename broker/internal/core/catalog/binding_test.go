package catalog

import (
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/internal/wire"
)

func files(entry string) wire.Server { return serverOf(entry, "files", "read") }

func TestTheNameOfACopyGoesToNoOtherServer(t *testing.T) {
	c := &Catalog{MaxTools: 100}
	upgraded := c.Adopt([][]wire.Server{servers(files("docs"), files("photos"))})[0]
	check.Equal(t, "the upgraded node", namesOf(upgraded), "docs_read@docs photos_read@photos")
	check.Equal(t, "a new node", namesOf(c.Build(servers(files("vault")), nil)), "read@vault")
	check.Equal(t, "one with the same entry", namesOf(c.Build(servers(files("docs")), nil)), "docs_read@docs")
	check.Equal(t, "a successor", namesOf(c.Build(servers(files("keys"), files("photos")), upgraded)),
		"photos_read@photos read@keys")

	c = &Catalog{MaxTools: 100}
	set := c.Build(servers(files("docs"), files("photos")), nil)
	c.Build(servers(serverOf("docs", "files-2", "read"), files("photos")), set)
	check.Equal(t, "once the first copy is another program", namesOf(c.Build(servers(files("vault")), nil)),
		"vault_read@vault")
}

func TestAToolWithSeveralFormat1Names(t *testing.T) {
	c := &Catalog{MaxTools: 100}
	mail := serverOf("mail", "imap", "read")
	sets := c.Adopt([][]wire.Server{servers(files("docs"), mail), servers(files("disk"))})
	check.Equal(t, "a new node", namesOf(c.Build(servers(files("vault")), nil)), "read@vault")
	check.Equal(t, "a renamed entry", namesOf(c.Build(servers(files("papers"), mail), sets[0])),
		"docs_read@papers mail_read@mail")
	check.Equal(t, "another", namesOf(c.Build(servers(files("drive")), sets[1])), "read@drive")
}

func TestAToolThatFormat1RefusedTakesNoNameInUse(t *testing.T) {
	c := &Catalog{MaxTools: 100}
	nodes := [][]wire.Server{
		servers(serverOf("old", "p", "team/push", "a/b", "a.b")), servers(serverOf("young", "q", "team_push")),
	}
	for range 2 {
		sets := c.Adopt(nodes)
		check.Equal(t, "on another node", namesOf(sets[1]), "team_push@young")
		check.Equal(t, "on its own", sets[0].Find("a_b").Original, "a.b")
	}
}
