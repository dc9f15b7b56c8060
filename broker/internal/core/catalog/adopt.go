package catalog

import (
	"slices"
	"time"

	"github.com/nexusd/nexusd/internal/lazyregexp"
	"github.com/nexusd/nexusd/internal/wire"
)

// format1Name matches the names that format 1 took. A tool with any other was not listed, and so is named last.
var format1Name = lazyregexp.New(`^[A-Za-z0-9_.-]{1,128}$`)

func wasRefused(tool Tool) bool { return !format1Name.MatchString(tool.Original) }

func wasListed(tool Tool) bool { return !wasRefused(tool) }

// Adopt returns the Sets of nodes whose manifests were stored in format 1, which stored no names. Each tool keeps the
// name that it had. If several programs shared a name, agentlink's tool keeps it, or else that of the node which comes
// first; the others are renamed, so that scopes still cover them. After a Save, it gives the same result again.
func (c *Catalog) Adopt(nodes [][]wire.Server) []*Set {
	sets := make([]*Set, len(nodes))
	names := make([][]Naming, len(nodes))
	for i, servers := range nodes {
		sets[i] = c.check(servers)
		tools := sets[i].Tools
		refused := slices.DeleteFunc(slices.Clone(tools), wasListed)
		sets[i].Tools = append(slices.DeleteFunc(tools, wasRefused), refused...)
		names[i] = c.format1Names(sets[i].Tools)
	}
	all, unlock := c.lock()
	defer unlock()
	const agentlinkKeeps, firstKeeps, restSplit = 0, 1, 2
	for pass := range restSplit + 1 {
		for i, set := range sets {
			for j := range set.Tools {
				tool, naming := &set.Tools[j], names[i][j]
				if tool.Listing != unlisted || pass == agentlinkKeeps && tool.Server != wire.BuiltinServer ||
					pass < restSplit && wasRefused(*tool) {
					continue
				}
				listing := &Listing{Naming: naming}
				switch known := all.firstNamed(set.identity(tool), naming.Name); {
				case known != nil:
					tool.Listing = known
				case all.byName[naming.Name] == nil:
					tool.Listing = all.create(set, tool, listing)
				case pass > firstKeeps:
					tool.Listing = all.create(set, tool, listing.renamed(all.prefixed(set, tool)))
				}
			}
		}
	}
	for _, set := range sets {
		all.count(set.sort(), 1)
	}
	return sets
}

func (all *listings) firstNamed(identity, name string) *Listing {
	for _, id := range all.byIdentity[identity] {
		if all.byID[id].NamedAt(time.Time{}).Name == name {
			return all.byID[id]
		}
	}
	return nil
}

// format1Names names one node's tools by that node alone: a name that several of its servers use gets the server's
// before it, except on agentlink's own tool.
func (c *Catalog) format1Names(tools []Tool) []Naming {
	users := make(map[string]int, len(tools))
	for _, tool := range tools {
		users[tool.Original]++
	}
	taken := func(name string) bool { return users[name] > 0 || c.reserved(name) }
	names := make([]Naming, len(tools))
	for i, tool := range tools {
		name, full := tool.Original, tool.Original
		if users[full] > 1 && tool.Server != wire.BuiltinServer {
			full = tool.ServerPrefix() + full
		}
		if full != tool.Original || tool.Short != tool.Original {
			name = fitToolName(full, taken)
			users[name] = 1
		}
		if full != tool.Original && users[full] > 0 {
			full = name
		}
		names[i] = newNaming(name, full)
	}
	return names
}
