package console

import (
	"cmp"
	"context"
	"net/http"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/sdk/page"
)

// The pages about one node. A name goes in the query, where a browser leaves ".." alone.
const (
	filesPath   = homePath + "/files"
	tasksPath   = homePath + "/tasks"
	taskPath    = tasksPath + "/task"
	skillsPath  = homePath + "/skills"
	skillPath   = skillsPath + "/skill"
	serversPath = homePath + "/mcp"
	serverPath  = serversPath + "/server"

	chooser        = "/choose"
	nodePreference = "node"
)

func registerNodePages(add func(string, handler, actions)) {
	for _, section := range []string{filesPath, tasksPath, skillsPath, serversPath} {
		add(section+chooser, needs(toAct, showChooser), nil)
	}
	add(filesPath, fromNode("files.html", loadFiles),
		actions{"download": withNode(downloadFile), "upload": withNode(uploadFile)})
	add(tasksPath, fromNode("tasks.html", loadTasks), nil)
	add(taskPath, fromNode("task.html", loadTask), actions{"delete": changeNode(deleteTask)})
	add(skillsPath, fromNode("skills.html", loadSkills), nil)
	add(skillPath, fromNode("skill.html", loadSkill), nil)
	add(serversPath, fromNode("servers.html", loadServers), nil)
	add(serversPath+"/add", withNode(showServerForm), actions{"add": changeNode(addServer)})
	add(serversPath+"/edit", withNode(showServerEditor), actions{"save": changeNode(editServer)})
	control := changeNode(controlServer)
	add(serverPath, fromNode("server.html", loadServer), actions{
		"enable": control, "disable": control, "refresh": control, "remove": control, "auth_clear": control,
		"authorize": changeNode(authorizeServer), "set": changeNode(setVariable), "unset": changeNode(unsetVariable),
	})
	add(nodesPath+"/{node}/glance", showSummary, nil)
}

// nodeRequest is a request for a page about one node.
type nodeRequest struct {
	*request
	Node fleet.Info
	// Section is the path of the menu's entry.
	Section string
	// Content is nil until the node has answered.
	Content map[string]any
	Failure *fault.Error
}

// withNode serves a page for the node whose id is in its address. A page is shown at no other
// address, so its forms reach the node that it showed, whatever has been chosen or renamed since.
func withNode(serve func(nodeRequest) error) handler {
	return needs(toAct, func(r *request) error {
		area, _, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, homePath+"/"), "/")
		n := nodeRequest{request: r, Section: homePath + "/" + area}
		isForm := r.Method == http.MethodPost
		named := r.Query("node")
		if named == "" {
			if isForm {
				return errBadForm
			}
			named = r.preferredNode(n.Section)
			if named == "" {
				return r.redirect(n.Section + chooser)
			}
		}
		node, err := r.admin.Node(named)
		if err != nil {
			return r.showAs(http.StatusNotFound, "nodegone.html", n)
		}
		if err := r.checkSection(n.Section, node.Record); err != nil {
			return err
		}
		if !isForm && r.Query("node") != node.ID {
			return r.redirect(r.with("node", node.ID))
		}
		if !isForm && !r.isFragment() { // a tab that updates itself chooses nothing
			r.console.Users.SetPreference(r.w, nodePreference, node.ID, user.BrowserTTL)
		}
		n.Node = node
		return serve(n)
	})
}

// checkSection says whether the user may open a section of the menu for a node.
func (r *request) checkSection(section string, node fleet.Record) error {
	if section == filesPath {
		return r.checkReach(node)
	}
	return r.checkRuntime(node)
}

// preferredNode is the one that this browser chose last, unless it is closed to whoever is signed in now.
func (r *request) preferredNode(section string) string {
	chosen := r.console.Users.Preference(r.Request, nodePreference)
	node, err := r.admin.FindNode(chosen)
	if err != nil && r.Inspects() || err == nil && r.checkSection(section, node.Record()) == nil {
		return chosen // the page says so if it is removed
	}
	return ""
}

// Link leads to another page about the same node.
func (n nodeRequest) Link(path string, query ...any) string {
	return page.Link(path, append(query, "node", n.Node.ID)...)
}

// Unsupported reports a page that the node's kind has nothing for.
func (n nodeRequest) Unsupported() bool { return isForAgentDock(n.Section) && !n.Node.CallsBack() }

func isForAgentDock(section string) bool { return section == tasksPath || section == skillsPath }

// Reachable reports whether the node can be asked for this page.
func (n nodeRequest) Reachable() bool { return n.Node.Enabled && n.Node.Online && !n.Unsupported() }

func showChooser(r *request) error {
	section := path.Dir(r.URL.Path)
	nodes := slices.DeleteFunc(
		r.admin.Nodes(),
		func(n admin.Node) bool { return r.checkSection(section, n.Record()) != nil },
	)
	return r.show("chooser.html", map[string]any{
		"Nodes": r.listNodes(nodes, 50), "Section": section, "AgentDockOnly": isForAgentDock(section),
		"Chosen": r.console.Users.Preference(r.Request, nodePreference),
	})
}

// fromNode is withNode for a page whose content comes from its node, after the page itself has arrived.
// It asks the node only for the script's request, or at the WaitURL.
func fromNode(name string, load func(context.Context, nodeRequest) (map[string]any, error)) handler {
	return withNode(func(n nodeRequest) error {
		if n.nodeUnchanged(n.Node) {
			return nil
		}
		if !n.Reachable() || !n.isFragment() && n.Query("wait") == "" {
			return n.show(name, n)
		}
		ctx, cancel := n.withTimeout(n.Context())
		defer cancel()
		content, err := load(ctx, n)
		status := http.StatusOK
		if err != nil {
			status, n.Failure = web.Explain(n.w, n.Request, err)
		} else {
			n.Content = content
		}
		return n.showAs(status, name, n)
	})
}

func (n nodeRequest) withTimeout(ctx context.Context) (context.Context, context.CancelFunc) {
	timeout := n.console.Timeout
	return context.WithTimeoutCause(ctx, timeout, fault.New(fault.Unavailable,
		"The node %q did not answer within %v. It may be busy, or its link may be failing.", n.Node.Name, timeout))
}

func (n nodeRequest) runtime() admin.Runtime { return n.admin.Runtime(n.Node.ID) }

// changeNode is withNode for a form that makes a change on the node. That may start a server, so it waits long.
func changeNode(change func(context.Context, nodeRequest) error) handler {
	return withNode(func(n nodeRequest) error {
		ctx, cancel := context.WithTimeoutCause(n.Context(), time.Minute, fault.New(fault.OutcomeUnknown,
			"The node %q did not answer within a minute. It may have made the change: check before repeating it.",
			n.Node.Name))
		defer cancel()
		defer n.console.forgetSummaries(n.Node.ID)
		return change(ctx, n)
	})
}

// object is a JSON object from a node's runtime. Its shape varies with the node's
// version, so a member that is missing, or of another type, reads as empty.
type object mcp.Object

func asObject(raw mcp.Raw, err error) (object, error) { return object(mcp.AsObject(raw)), err }

// Text is the first of these members that holds a string, a number or a truth value.
func (o object) Text(names ...string) string {
	for _, name := range names {
		if text := scalar(mcp.Object(o).Get(name)); text != "" {
			return text
		}
	}
	return ""
}

func scalar(value mcp.Raw) string {
	switch kind := mcp.Kind(value); {
	case kind == '"':
		return mcp.Unquote(value)
	case mcp.Absent(value) || kind == '{' || kind == '[':
		return ""
	}
	return string(value)
}

// Number is a whole number, or else 0.
func (o object) Number(name string) int64 {
	number, _ := strconv.ParseInt(o.Text(name), 10, 64)
	return number
}

// Milliseconds is Number for the template function of that name.
func (o object) Milliseconds(name string) float64 { return float64(o.Number(name)) }

// Time is nil unless the member holds one.
func (o object) Time(name string) *time.Time {
	if at := o.parseTime(name); !at.IsZero() {
		return &at
	}
	return nil
}

func (o object) parseTime(name string) time.Time {
	at, _ := time.Parse(time.RFC3339, o.Text(name))
	return at
}

// Object is a member that is an object.
func (o object) Object(name string) object { return object(mcp.Object(o).Object(name)) }

// List has the objects of an array.
func (o object) List(name string) (items []object) {
	for _, raw := range mcp.Object(o).Array(name) {
		if item := mcp.AsObject(raw); item != nil {
			items = append(items, object(item))
		}
	}
	return items
}

// Texts has the items of an array as text.
func (o object) Texts(name string) (texts []string) {
	for _, raw := range mcp.Object(o).Array(name) {
		texts = append(texts, scalar(raw))
	}
	return texts
}

// Label is a member such as "not_started", for people.
func (o object) Label(name string) string { return strings.ReplaceAll(o.Text(name), "_", " ") }

// state is the status of a task, step, review or server. Tone is the class of its badge.
type state struct{ Label, Tone string }

var states = map[string]state{
	"active": {"Active", "good"}, "blocked": {"Blocked", "warn"}, "completed": {"Completed", ""},
	"pending": {"Pending", ""}, "in_progress": {"In progress", "good"}, "pass": {"Passed", "good"},
	"failed": {"Failed", "bad"},
	"ready":  {"Ready", "good"}, "idle": {"Idle", ""}, "starting": {"Starting", ""}, "error": {"Failing", "bad"},
	"disabled": {"Disabled", "warn"}, "auth_required": {"Needs a sign-in", "warn"},
	"authorizing": {"Signing in", "warn"}, "unresponsive": {"Not answering", "bad"},
	"unstable": {"Keeps crashing", "bad"},
}

func stateOf(status string) state {
	return cmp.Or(states[status], state{Label: strings.ReplaceAll(status, "_", " ")})
}

// Status counts a server as disabled, whatever else it says.
func (o object) Status() string {
	if o.Text("enabled") == "false" {
		return "disabled"
	}
	return o.Text("status")
}

// State describes Status.
func (o object) State() state { return stateOf(o.Status()) }
