package console

import (
	"context"
	"slices"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"golang.org/x/sync/singleflight"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
	"github.com/nexusd/nexusd/sdk/page"
)

// Each read of a node is audited. So all pages share a glance for summaryTTL, and one that stays open renews it only
// after summaryRefresh.
const summaryTTL, summaryRefresh = time.Minute, 5 * time.Minute

const previewItems, previewTasks, maxPreviewName, maxLink = 4, 3, 80, 2000

// sample is the start of one of a node's lists, for its card.
type preview struct {
	Title, Link, Failure string
	// None, if set, says that there are no items.
	None  string
	Items []previewItem
	More  int
	// Long is for items that need a line each.
	Long bool
}

type previewItem struct{ Name, Link, State, Tone string }

// add notes a status only if it needs attention, and lets such an item displace another. It clips, since a sample is
// kept.
func (s *preview) add(name, link, status string) {
	item := previewItem{Name: catalog.Clip(name, maxPreviewName), Link: link}
	if state := stateOf(status); state.Tone == "warn" || state.Tone == "bad" {
		item.State, item.Tone = state.Label, state.Tone
	}
	if len(link) > maxLink {
		item.Link = s.Link
	}
	if len(s.Items) < previewItems {
		s.Items = append(s.Items, item)
		return
	}
	s.More++
	if calm := slices.IndexFunc(s.Items, func(other previewItem) bool { return other.State == "" }); calm >= 0 && item.State != "" {
		s.Items[calm] = item
	}
}

// ServersOf is what an agentlink has announced, so it takes no request. It is nil for an AgentDock.
func (v *request) ServersOf(node fleet.Info) *preview {
	if node.CallsBack() {
		return nil
	}
	n := nodeRequest{Node: node}
	servers := &preview{Title: "MCP servers", Link: n.Link(serversPath), None: "None running"}
	for _, server := range node.Servers {
		if server.Name != wire.BuiltinServer {
			servers.add(server.Name, n.Link(serverPath, "name", server.Name), server.Status)
		}
	}
	return servers
}

// glance is what an AgentDock said for its card. Failure is why it has not every sample.
type summary struct {
	At       time.Time
	Previews []preview
	Failure  string
}

func (n nodeRequest) summary(ctx context.Context) *summary {
	ctx, cancel := n.withTimeout(ctx)
	defer cancel()
	taken := &summary{At: time.Now()}
	take := func(s preview, fill func(*preview) error) {
		if taken.Failure != "" {
			return
		}
		switch err := fill(&s); {
		case err == nil:
		case ctx.Err() != nil || fault.Is(err, fault.Unavailable) || fault.Is(err, fault.NodeOffline):
			taken.Failure = fault.Public(ctx, err).Message
			return
		default: // an older node may lack one list
			s.Failure = catalog.Clip(fault.Public(ctx, err).Message, 2*maxPreviewName)
		}
		taken.Previews = append(taken.Previews, s)
	}
	take(preview{Title: "MCP servers", Link: n.Link(serversPath)}, func(s *preview) error {
		got, err := n.get(ctx, []string{"mcp"})
		for _, server := range got.List("servers") {
			s.add(server.Text("display_name", "name"), n.Link(serverPath, "name", server.Text("name")), server.Status())
		}
		return err
	})
	take(preview{Title: "Skills", Link: n.Link(skillsPath)}, func(s *preview) error {
		got, err := n.get(ctx, []string{"skills"})
		for _, skill := range got.List("skills") {
			s.add(skill.Text("name", "skill"), n.SkillLink(skill), "")
		}
		return err
	})
	take(preview{Title: "Recent tasks", Link: n.Link(tasksPath), Long: true}, func(s *preview) error {
		tasks, err := n.tasks(ctx, "")
		for _, task := range tasks[:min(len(tasks), previewTasks)] {
			s.add(task.TaskTitle(), n.Link(taskPath, "id", task.TaskID()), task.Status())
		}
		return err
	})
	return taken
}

// glances has the last one of each node that was lately on a page.
type summaryCache struct {
	last   *lru.Cache[string, *summary]
	taking *singleflight.Group
}

func newSummaryCache() summaryCache {
	last, _ := lru.New[string, *summary](512) // fails only for a size below 1
	return summaryCache{last, &singleflight.Group{}}
}

func (g summaryCache) forget(nodeID string) { g.last.Remove(nodeID) }

func (g summaryCache) of(nodeID string) (last *summary, fresh bool) {
	last, _ = g.last.Get(nodeID)
	return last, last != nil && time.Since(last.At) < summaryTTL
}

func (g summaryCache) renew(n nodeRequest) {
	_, _, _ = g.taking.Do(n.Node.ID, func() (any, error) { // a glance holds its own failure
		if _, fresh := g.of(n.Node.ID); !fresh {
			g.last.Add(n.Node.ID, n.summary(context.WithoutCancel(n.Context()))) // other tabs may be waiting for it
		}
		return nil, nil
	})
}

// summaryRegion shows the last glance, and loads itself From after Pause seconds.
type summaryRegion struct {
	NodeID, From string
	Pause        int
	Last         *summary
}

// SummaryOf never asks the node. It is nil unless that is an AgentDock that is online.
func (v *request) SummaryOf(node fleet.Info) *summaryRegion {
	if !node.CallsBack() || !node.Online {
		return nil
	}
	last, fresh := v.console.summaryCache.of(node.ID)
	region := &summaryRegion{NodeID: node.ID, From: nodesPath + "/" + node.ID + "/glance", Last: last}
	switch {
	case !fresh: // with no pause, the script counts it among the slow regions, of which it loads few at once
		region.From = page.Link(region.From, "wait", "yes")
	case last.Failure != "":
		region.Pause = int(summaryTTL.Seconds())
	default:
		region.Pause = int(summaryRefresh.Seconds())
	}
	return region
}

func (c *Console) showSummary(v *request) error {
	node, err := c.Fleet.Find(v.PathValue("node"))
	if err != nil {
		return err
	}
	if info := node.Info(); v.Query("wait") != "" && v.SummaryOf(info) != nil {
		c.summaryCache.renew(nodeRequest{request: v, Node: info})
	}
	return v.show("summary.html", node.Info())
}
