package console

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
	"github.com/nexusd/nexusd/sdk/page"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// nodeList is one page of the nodes that the query's "q", "state" and "user" select.
type nodeList struct {
	page.Pager
	Nodes       []fleet.Info
	All, Online int
}

func (r *request) listNodes(nodes []admin.Node, perPage int) nodeList {
	words := r.search()
	state := r.Query("state")
	list := nodeList{All: len(nodes)}
	var selected []admin.Node
	for _, node := range nodes {
		record := node.Record()
		online := node.Link.Status().Online
		if online {
			list.Online++
		}
		named := strings.Contains(strings.ToLower(record.Name+"\n"+record.Description), words) ||
			record.ID == words || slices.Contains(record.Tags, strings.TrimPrefix(words, authz.TagPrefix))
		if named && (state == "" || online == (state == "online")) {
			selected = append(selected, node)
		}
	}
	selected = ofChosenUser(r, selected, func(node admin.Node) string { return node.Record().UserID })
	selected, list.Pager = paginate(r, selected, perPage)
	list.Nodes = describe(selected)
	return list
}

// NoNodes is the data of the part "no nodes".
func (r *request) NoNodes(list nodeList) map[string]bool {
	return map[string]bool{"Filtered": list.All > 0, "Partial": !r.Inspects(), "MayPair": r.Acts()}
}

func describe(nodes []admin.Node) (infos []fleet.Info) {
	for _, node := range nodes {
		infos = append(infos, node.Info())
	}
	return infos
}

func showNodes(r *request) error { return r.show("nodes.html", r.listNodes(r.admin.Nodes(), 50)) }

// nodePermission is a permission that a node has, or could have.
type nodePermission struct {
	Name, Description string
	Held              bool
}

func showNode(r *request) error {
	found, err := r.admin.FindNode(r.PathValue("node"))
	if err != nil {
		return err
	}
	node := found.Info()
	// Its forms must reach this node, whoever has the name by then.
	if r.Method != http.MethodPost && r.PathValue("node") != node.ID {
		return r.redirect(nodesPath + "/" + node.ID)
	}
	var permissions []nodePermission
	var ticked []string
	for _, offered := range r.admin.Permissions(protocol.Node) {
		held := slices.Contains(node.Permissions, offered.Name)
		if r.admin.CheckGrant(node.Record, offered.Name) != nil && !held {
			continue
		}
		if held {
			ticked = append(ticked, offered.Name)
		}
		if r.PostFormValue("do") == "save" {
			held = r.Checked("permission", offered.Name)
		}
		permissions = append(permissions, nodePermission{offered.Name, offered.Description, held})
	}
	return r.show("node.html", map[string]any{
		"Node": node, "Grants": permissions, "Ticked": ticked, "Whole": found.SeenWhole(),
		"MayDescribe": found.Allows(r.SignIn.Principal, fleet.Change{Description: new(node.Description + ".")}),
		"MayEnable":   !node.UserDisabled && found.Allows(r.SignIn.Principal, fleet.Change{Enabled: new(true)}),
	})
}

func without(list, others []string) []string {
	return slices.DeleteFunc(slices.Clone(list), func(item string) bool { return slices.Contains(others, item) })
}

func common(list, others []string) []string { return without(list, without(list, others)) }

func saveNode(r *request) error {
	node, err := r.admin.FindNode(r.PathValue("node"))
	if err != nil {
		return err
	}
	record := node.Record()
	tags := splitList(r.PostFormValue("tags"), ",")
	if err := r.admit(&tags); err != nil {
		return page.At("tags", err)
	}
	for i := range tags {
		if tags[i], err = fleet.CleanTag(tags[i]); err != nil {
			return page.At("tags", err)
		}
	}
	if !r.Administers() { // the form has no such field
		record.Tags = nil
	}
	oldTags := strings.Fields(r.Was("tags", strings.Join(record.Tags, " ")))
	checked := r.PostForm["permission"]
	oldPermissions := strings.Fields(r.Was("permission", strings.Join(record.Permissions, " ")))
	change := fleet.Change{
		AddTags: without(tags, oldTags), RemoveTags: common(without(oldTags, tags), record.Tags),
		Allow: without(checked, oldPermissions), Disallow: common(without(oldPermissions, checked), record.Permissions),
	}
	if name := r.PostFormValue("name"); name != r.Was("name", record.Name) {
		change.Name = &name
	}
	was := r.Was("description", record.Description)
	if text := plainLines(r.Submitted("description", was)); text != was {
		change.Description = &text
	}
	if err := r.admit(&change); err != nil {
		return err
	}
	_, err = r.admin.ChangeNode(node.ID, change)
	return r.finish(err, nodesPath+"/"+node.ID, "The node is saved.")
}

func switchNode(r *request) error {
	action := r.PostFormValue("do")
	_, err := r.admin.ChangeNode(r.PathValue("node"), fleet.Change{Enabled: new(action == "enable")})
	return r.reload(err, "The node is "+action+"d.")
}

func shareNode(r *request) error {
	action := r.PostFormValue("do")
	_, err := r.admin.ChangeNode(r.PathValue("node"), fleet.Change{Shared: new(action == "share")})
	notices := map[string]string{"share": "The node is shared.", "unshare": "The node is personal again."}
	return r.reload(err, notices[action])
}

func removeNode(r *request) error {
	_, err := r.admin.RemoveNode(r.PathValue("node"))
	return r.finish(err, nodesPath, "The node is removed.")
}

const maxNewNodes = 20

func showPairing(r *request) error {
	picker, err := r.pickUser()
	if err != nil {
		return err
	}
	return r.show("pair.html", map[string]any{"Picker": picker})
}

func createPairing(r *request) error {
	since := time.Now().Unix()
	pairing, err := r.admin.CreatePairing(r.Query("user"), r.Checked("trust", "yes"))
	if err != nil {
		return err
	}
	return r.show("pair.html", map[string]any{
		"Pairing": pairing, "CA": r.console.Edge.OwnCA, "SecondsLeft": int(time.Until(pairing.ExpiresAt).Seconds()),
		"NewNodes": map[string]any{"Since": since, "User": r.Query("user")},
	})
}

// showNewNodes lists the nodes that were paired for a user since a code was made.
func showNewNodes(r *request) error {
	since, _ := strconv.ParseInt(r.Query("since"), 10, 64) // without one, every node is new
	holder, err := r.admin.FindUser(cmp.Or(r.Query("user"), r.Me().ID))
	if err != nil {
		return err
	}
	var found []fleet.Info
	for _, node := range r.admin.Nodes() {
		if record := node.Record(); record.UserID == holder.ID && record.PairedAt.Unix() >= since &&
			len(found) < maxNewNodes {
			found = append(found, node.Info())
		}
	}
	return r.show("newnodes.html", map[string]any{
		"Since": since, "User": r.Query("user"), "Nodes": found, "Own": holder.ID == r.Me().ID,
	})
}

const (
	// Each read of a node is audited. So a user's pages share a summary for summaryTTL, and a page that stays open
	// renews it only after summaryRefresh, or later if it is left alone.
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
	if node.CallsBack() || !r.SeesTools(node) {
		return nil
	}
	link := nodeRequest{Node: node}.Link
	if !r.ManagesServers(node) {
		link = func(string, ...any) string { return "" }
	}
	servers := &preview{Title: "MCP servers", Link: link(serversPath), None: "None running"}
	for _, server := range node.Servers {
		if server.Name != wire.BuiltinServer {
			servers.add(server.Name, link(serverPath, "name", server.Name), server.Status)
		}
	}
	return servers
}

// summary is what an AgentDock said for its card. Failure is why a preview is missing.
type summary struct {
	// stamp is the node's when it was read.
	stamp    string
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

// summaryKey keeps users' summaries apart: each read is judged and audited as its user's, and its failure is theirs.
type summaryKey struct{ userID, nodeID string }

func (c *Console) forgetSummaries(nodeID string) {
	for _, key := range c.summaries.Keys() {
		if key.nodeID == nodeID {
			c.summaries.Remove(key)
		}
	}
}

func (r *request) lastSummary(nodeID string) (last *summary, fresh bool) {
	last, _ = r.console.summaries.Get(summaryKey{r.Me().ID, nodeID})
	// Another broker's forgetSummaries does not reach this one.
	if last != nil && r.console.Cluster != nil && last.stamp != r.stampOf(nodeID) {
		return nil, false
	}
	return last, last != nil && time.Since(last.At) < max(summaryTTL, nodeRefresh(r.idle()))
}

// summaryRegion shows the last summary, and loads itself From after Pause seconds.
type summaryRegion struct {
	NodeID, From string
	Pause        int
	Last         *summary
}

// SummaryOf never asks the node. It is nil unless that is an AgentDock that is online, and that the user may ask.
func (r *request) SummaryOf(node fleet.Info) *summaryRegion {
	if !node.CallsBack() || !node.Online || !r.ManagesServers(node) {
		return nil
	}
	last, fresh := r.lastSummary(node.ID)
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
	if err := cmp.Or(err, r.checkRuntime(node.Record)); err != nil {
		return err
	}
	if r.Query("wait") != "" && r.SummaryOf(node) != nil {
		key := summaryKey{r.Me().ID, node.ID}
		_, _, _ = r.console.summarizing.Do(fmt.Sprint(key), func() (any, error) { // a summary holds its own failure
			if _, fresh := r.lastSummary(node.ID); !fresh {
				stamp := r.stampOf(node.ID)
				read := nodeRequest{request: r, Node: node}.readSummary()
				read.stamp = stamp
				r.console.summaries.Add(key, read)
			}
			return nil, nil
		})
	}
	return r.show("summary.html", node)
}
