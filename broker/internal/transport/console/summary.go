package console

import (
	"context"
	"slices"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
	"github.com/nexusd/nexusd/sdk/page"
)

const (
	// Each read of a node is audited. So all pages share a summary for summaryTTL, and a page that stays open renews
	// it only after summaryRefresh.
	summaryTTL     = time.Minute
	summaryRefresh = 5 * time.Minute

	previewItems   = 4
	previewTasks   = 3
	maxPreviewName = 80
	maxLink        = 2000
)

// preview is the start of one of a node's lists, for its card.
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

// add notes a status only if it needs attention, and lets such an item displace another. It clips, since a preview
// is cached.
func (p *preview) add(name, link, status string) {
	item := previewItem{Name: catalog.Clip(name, maxPreviewName), Link: link}
	if state := stateOf(status); state.Tone == "warn" || state.Tone == "bad" {
		item.State = state.Label
		item.Tone = state.Tone
	}
	if len(link) > maxLink {
		item.Link = p.Link
	}
	if len(p.Items) < previewItems {
		p.Items = append(p.Items, item)
		return
	}
	p.More++
	healthy := slices.IndexFunc(p.Items, func(other previewItem) bool { return other.State == "" })
	if healthy >= 0 && item.State != "" {
		p.Items[healthy] = item
	}
}

// ServersOf is what an agentlink has announced, so it takes no request. It is nil for an AgentDock.
func (r *request) ServersOf(node fleet.Info) *preview {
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

// summary is what an AgentDock said for its card. Failure is why a preview is missing.
type summary struct {
	At       time.Time
	Previews []preview
	Failure  string
}

func (n nodeRequest) readSummary() *summary {
	ctx, cancel := n.withTimeout(context.WithoutCancel(n.Context())) // other tabs may be waiting for it
	defer cancel()
	result := &summary{At: time.Now()}
	collect := func(p preview, fill func(*preview) error) {
		if result.Failure != "" {
			return
		}
		err := fill(&p)
		switch {
		case err == nil:
		case ctx.Err() != nil || fault.Is(err, fault.Unavailable) || fault.Is(err, fault.NodeOffline):
			result.Failure = fault.Public(ctx, err).Message
			return
		default: // an older node may lack one list
			p.Failure = catalog.Clip(fault.Public(ctx, err).Message, 2*maxPreviewName)
		}
		result.Previews = append(result.Previews, p)
	}
	collect(preview{Title: "MCP servers", Link: n.Link(serversPath)}, func(p *preview) error {
		got, err := asObject(n.runtime().Servers(ctx))
		for _, server := range got.List("servers") {
			p.add(server.Text("display_name", "name"), n.Link(serverPath, "name", server.Text("name")), server.Status())
		}
		return err
	})
	collect(preview{Title: "Skills", Link: n.Link(skillsPath)}, func(p *preview) error {
		got, err := asObject(n.runtime().Skills(ctx))
		for _, skill := range got.List("skills") {
			p.add(skill.Text("name", "skill"), n.SkillLink(skill), "")
		}
		return err
	})
	collect(preview{Title: "Recent tasks", Link: n.Link(tasksPath), Long: true}, func(p *preview) error {
		tasks, err := n.tasks(ctx, "")
		for _, task := range tasks[:min(len(tasks), previewTasks)] {
			p.add(task.TaskTitle(), n.Link(taskPath, "id", task.TaskID()), task.Status())
		}
		return err
	})
	return result
}

func (c *Console) lastSummary(nodeID string) (last *summary, fresh bool) {
	last, _ = c.summaries.Get(nodeID)
	return last, last != nil && time.Since(last.At) < summaryTTL
}

// summaryRegion shows the last summary, and loads itself From after Pause seconds.
type summaryRegion struct {
	NodeID, From string
	Pause        int
	Last         *summary
}

// SummaryOf never asks the node. It is nil unless that is an AgentDock that is online.
func (r *request) SummaryOf(node fleet.Info) *summaryRegion {
	if !node.CallsBack() || !node.Online {
		return nil
	}
	last, fresh := r.console.lastSummary(node.ID)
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

func showSummary(r *request) error {
	node, err := r.admin.Node(r.PathValue("node"))
	if err != nil {
		return err
	}
	if r.Query("wait") != "" && r.SummaryOf(node) != nil {
		_, _, _ = r.console.summarizing.Do(node.ID, func() (any, error) { // a summary holds its own failure
			if _, fresh := r.console.lastSummary(node.ID); !fresh {
				r.console.summaries.Add(node.ID, nodeRequest{request: r, Node: node}.readSummary())
			}
			return nil, nil
		})
	}
	return r.show("summary.html", node)
}
