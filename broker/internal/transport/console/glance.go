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

// Each read of a node is audited. So all pages share a glance for glanceLife, and one that stays open renews it only
// after glancePause.
const glanceLife, glancePause = time.Minute, 5 * time.Minute

const sampledNames, sampledTasks, maxSampled, maxLink = 4, 3, 80, 2000

// sample is the start of one of a node's lists, for its card.
type sample struct {
	Title, Link, Failure string
	// None, if set, says that there are no items.
	None  string
	Items []sampled
	More  int
	// Long is for items that need a line each.
	Long bool
}

type sampled struct{ Name, Link, State, Tone string }

// add notes a status only if it needs attention, and lets such an item displace another. It clips, since a sample is
// kept.
func (s *sample) add(name, link, status string) {
	item := sampled{Name: catalog.Clip(name, maxSampled), Link: link}
	if state := stateOf(status); state.Tone == "warn" || state.Tone == "bad" {
		item.State, item.Tone = state.Words, state.Tone
	}
	if len(link) > maxLink {
		item.Link = s.Link
	}
	if len(s.Items) < sampledNames {
		s.Items = append(s.Items, item)
		return
	}
	s.More++
	if calm := slices.IndexFunc(s.Items, func(other sampled) bool { return other.State == "" }); calm >= 0 && item.State != "" {
		s.Items[calm] = item
	}
}

// ServersOf is what an agentlink has announced, so it takes no request. It is nil for an AgentDock.
func (v *visit) ServersOf(node fleet.Info) *sample {
	if node.CallsBack() {
		return nil
	}
	n := onNode{Node: node}
	servers := &sample{Title: "MCP servers", Link: n.Link(serversPath), None: "None running"}
	for _, server := range node.Servers {
		if server.Name != wire.BuiltinServer {
			servers.add(server.Name, n.Link(serverPath, "name", server.Name), server.Status)
		}
	}
	return servers
}

// glance is what an AgentDock said for its card. Failure is why it has not every sample.
type glance struct {
	At      time.Time
	Samples []sample
	Failure string
}

func (n onNode) glance(ctx context.Context) *glance {
	ctx, cancel := n.patiently(ctx)
	defer cancel()
	taken := &glance{At: time.Now()}
	take := func(s sample, fill func(*sample) error) {
		if taken.Failure != "" {
			return
		}
		switch err := fill(&s); {
		case err == nil:
		case ctx.Err() != nil || fault.Is(err, fault.Unavailable) || fault.Is(err, fault.NodeOffline):
			taken.Failure = fault.Public(ctx, err).Message
			return
		default: // an older node may lack one list
			s.Failure = catalog.Clip(fault.Public(ctx, err).Message, 2*maxSampled)
		}
		taken.Samples = append(taken.Samples, s)
	}
	take(sample{Title: "MCP servers", Link: n.Link(serversPath)}, func(s *sample) error {
		got, err := n.get(ctx, []string{"mcp"})
		for _, server := range got.List("servers") {
			s.add(server.Text("display_name", "name"), n.Link(serverPath, "name", server.Text("name")), server.Status())
		}
		return err
	})
	take(sample{Title: "Skills", Link: n.Link(skillsPath)}, func(s *sample) error {
		got, err := n.get(ctx, []string{"skills"})
		for _, skill := range got.List("skills") {
			s.add(skill.Text("name", "skill"), n.SkillLink(skill), "")
		}
		return err
	})
	take(sample{Title: "Recent tasks", Link: n.Link(tasksPath), Long: true}, func(s *sample) error {
		tasks, err := n.tasks(ctx, "")
		for _, task := range tasks[:min(len(tasks), sampledTasks)] {
			s.add(task.TaskTitle(), n.Link(taskPath, "id", task.TaskID()), task.Status())
		}
		return err
	})
	return taken
}

// glances has the last one of each node that was lately on a page.
type glances struct {
	last   *lru.Cache[string, *glance]
	taking *singleflight.Group
}

func newGlances() glances {
	last, _ := lru.New[string, *glance](512) // fails only for a size below 1
	return glances{last, &singleflight.Group{}}
}

func (g glances) forget(nodeID string) { g.last.Remove(nodeID) }

func (g glances) of(nodeID string) (last *glance, fresh bool) {
	last, _ = g.last.Get(nodeID)
	return last, last != nil && time.Since(last.At) < glanceLife
}

func (g glances) renew(n onNode) {
	_, _, _ = g.taking.Do(n.Node.ID, func() (any, error) { // a glance holds its own failure
		if _, fresh := g.of(n.Node.ID); !fresh {
			g.last.Add(n.Node.ID, n.glance(context.WithoutCancel(n.Context()))) // other tabs may be waiting for it
		}
		return nil, nil
	})
}

// glanceRegion shows the last glance, and loads itself From after Pause seconds.
type glanceRegion struct {
	NodeID, From string
	Pause        int
	Last         *glance
}

// GlanceAt never asks the node. It is nil unless that is an AgentDock that is online.
func (v *visit) GlanceAt(node fleet.Info) *glanceRegion {
	if !node.CallsBack() || !node.Online {
		return nil
	}
	last, fresh := v.console.glances.of(node.ID)
	region := &glanceRegion{NodeID: node.ID, From: nodesPath + "/" + node.ID + "/glance", Last: last}
	switch {
	case !fresh: // with no pause, the script counts it among the slow regions, of which it loads few at once
		region.From = page.Link(region.From, "wait", "yes")
	case last.Failure != "":
		region.Pause = int(glanceLife.Seconds())
	default:
		region.Pause = int(glancePause.Seconds())
	}
	return region
}

func (c *Console) showGlance(v *visit) error {
	node, err := c.Fleet.Find(v.PathValue("node"))
	if err != nil {
		return err
	}
	if info := node.Info(); v.Asked("wait") != "" && v.GlanceAt(info) != nil {
		c.glances.renew(onNode{visit: v, Node: info})
	}
	return v.show("glance.html", node.Info())
}
