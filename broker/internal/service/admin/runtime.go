package admin

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	runtimeRoot = "/internal/runtime"
	maxSegment  = 255
	// maxRuntimeBody is the most that an AgentDock takes.
	maxRuntimeBody = 64 << 10
)

// MaxTasks is the most tasks that a node lists at once.
const MaxTasks = 200

// Runtime manages what only a node knows: its tasks, Skills and MCP servers. Answers are the node's own JSON.
type Runtime struct {
	session *Session
	node    string
}

// Runtime returns the runtime of a node, by id or name.
func (s *Session) Runtime(node string) Runtime { return Runtime{s, node} }

// Check says whether the actor may use the runtime.
func (r Runtime) Check() error {
	_, _, err := r.open()
	return err
}

func (r Runtime) open() (*Service, Node, error) {
	parts, node, err := r.session.openNode(r.node)
	if err == nil {
		err = r.session.actor.Actor().CheckRuntime(node.Record().Authz())
	}
	return parts, node, err
}

func (r Runtime) onAgentDock() bool {
	node, err := r.session.FindNode(r.node)
	return err == nil && node.Record().Kind != wire.NodeKind
}

// Tasks lists an AgentDock's tasks. Either filter may be empty.
func (r Runtime) Tasks(ctx context.Context, status, limit string) (mcp.Raw, error) {
	if !slices.Contains([]string{"", "active", "blocked", "completed"}, status) {
		return nil, fault.New(fault.InvalidArgument, "The status must be active, blocked or completed.")
	}
	if count, err := strconv.Atoi(limit); limit != "" && (err != nil || count < 1 || count > MaxTasks) {
		return nil, fault.New(fault.InvalidArgument, "The limit must be a number from 1 to %d.", MaxTasks)
	}
	return r.get(ctx, url.Values{"status": {status}, "limit": {limit}}, "tasks")
}

// Task describes a task.
func (r Runtime) Task(ctx context.Context, id string) (mcp.Raw, error) {
	return r.get(ctx, nil, "tasks", id)
}

// DeleteTask deletes a task.
func (r Runtime) DeleteTask(ctx context.Context, id string) (mcp.Raw, error) {
	request := call.RuntimeRequest{Method: http.MethodDelete, Change: "node.task.delete", Subject: id}
	return r.send(ctx, request, nil, "tasks", id)
}

// Skills lists an AgentDock's Skills.
func (r Runtime) Skills(ctx context.Context) (mcp.Raw, error) { return r.get(ctx, nil, "skills") }

// Skill describes a Skill. ref, if not empty, picks one of several that share a name.
func (r Runtime) Skill(ctx context.Context, name, ref string) (mcp.Raw, error) {
	return r.get(ctx, url.Values{"skill_ref": {ref}}, "skills", name)
}

// SkillFiles lists a Skill's files.
func (r Runtime) SkillFiles(ctx context.Context, name, ref string) (mcp.Raw, error) {
	return r.get(ctx, url.Values{"skill_ref": {ref}}, "skills", name, "files")
}

// SkillDocument is the file that every Skill has. A Skill's member "document" is an object of no fixed shape.
const SkillDocument = "SKILL.md"

// SkillFile reads one of a Skill's files.
func (r Runtime) SkillFile(ctx context.Context, name, ref, path string) (mcp.Raw, error) {
	segments := append([]string{"skills", name, "files"}, strings.Split(path, "/")...)
	return r.get(ctx, url.Values{"skill_ref": {ref}}, segments...)
}

// Servers lists the node's MCP servers.
func (r Runtime) Servers(ctx context.Context) (mcp.Raw, error) { return r.get(ctx, nil, "mcp") }

// Server returns a server's state and definition.
func (r Runtime) Server(ctx context.Context, name string) (mcp.Raw, error) {
	return r.get(ctx, nil, "mcp", name)
}

// AddServer leaves it to the node to validate the definition, which only it can run.
func (r Runtime) AddServer(ctx context.Context, server mcpconfig.Dynamic) (mcp.Raw, error) {
	server.Transport = cmp.Or(server.Transport, mcpconfig.TransportOf(server.URL))
	server.Enabled = cmp.Or(server.Enabled, new(true))
	if r.onAgentDock() && strings.TrimSpace(server.Description) == "" {
		server.Description = "The MCP server " + server.Name // AgentDock requires one
	}
	return r.manageServer(ctx, "add", server.Name, mcp.AsObject(mcp.Encode(server)))
}

// EditServer changes a server that was added from the broker.
func (r Runtime) EditServer(ctx context.Context, name string, change mcpconfig.Change) (mcp.Raw, error) {
	answer, err := r.Server(ctx, name)
	switch described := mcp.AsObject(answer); {
	case err != nil:
		return nil, err
	case change == (mcpconfig.Change{}):
		return answer, nil
	case r.onAgentDock():
		return r.replaceServer(ctx, described, change)
	case !described.Flag("can_edit"):
		return nil, fault.New(fault.VersionMismatch, "This agentlink cannot edit a server. Upgrade it.")
	}
	return r.manageServer(ctx, "edit", name, mcp.Object{{Name: "change", Value: mcp.Encode(change)}})
}

// replaceServer edits on an AgentDock, which can only remove and add. If it refuses the new server, it gets the old
// one back.
func (r Runtime) replaceServer(ctx context.Context, described mcp.Object, change mcpconfig.Change) (mcp.Raw, error) {
	var old mcpconfig.Dynamic
	config := json.NewDecoder(bytes.NewReader(described.Get("config")))
	config.DisallowUnknownFields() // the new server would lack them
	if config.Decode(&old) != nil || old.Name == "" || old.URL+old.Command == "" ||
		described.Object("server").Text("plugin_name") != "" {
		return nil, fault.New(fault.Conflict, "This server can be edited only on its node.")
	}
	if err := r.checkNothingIsLost(ctx, described.Object("server"), old, change.Apply(old)); err != nil {
		return nil, err
	}
	// A client that leaves now must not leave the server removed.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Minute)
	defer cancel()
	if _, err := r.ControlServer(ctx, old.Name, "remove"); err != nil {
		return nil, err
	}
	answer, err := r.AddServer(ctx, change.Apply(old))
	if err == nil {
		return answer, nil
	}
	if _, lost := r.AddServer(ctx, old); lost != nil {
		refusal := fault.Public(ctx, err)
		return nil, fault.New(refusal.Code,
			"%s The server could not be put back as it was, so check whether the node still has it.", refusal.Message)
	}
	return nil, err
}

// checkNothingIsLost refuses to replace a server that may hold a variable's value or a sign-in. An AgentDock gives
// neither back, and does not promise to keep them when the server is removed.
func (r Runtime) checkNothingIsLost(ctx context.Context, server mcp.Object, old, next mcpconfig.Dynamic) error {
	refuse := func(loss string) error {
		return fault.New(fault.Conflict, "Nothing was changed: an AgentDock edits a server only by removing it, "+
			"which could lose %s. Edit it on the node, or remove it and add it again.", loss)
	}
	listed, err := r.Variables(ctx, old.Name)
	if err != nil {
		return err
	}
	for _, item := range mcp.AsObject(listed).Array("items") {
		if variable := mcp.AsObject(item); string(variable.Get("configured")) != "false" {
			return refuse("the value of " + catalog.Clip(variable.Text("key"), maxSegment))
		}
	}
	// An AgentDock says only when a sign-in is missing. One for another URL would be of no use.
	if old.URL != "" && next.URL == old.URL && server.Text("status") != "auth_required" {
		return refuse("its sign-in")
	}
	return nil
}

// ServerLog returns the end of a server's stderr, which only agentlink keeps.
func (r Runtime) ServerLog(ctx context.Context, name string) (mcp.Raw, error) {
	if r.onAgentDock() {
		return nil, fault.New(fault.NotFound,
			"This node runs AgentDock, which keeps no server's stderr for the broker.")
	}
	return r.get(ctx, nil, wire.LogsArea, name)
}

// ControlServer takes the action "enable", "disable", "refresh", "auth_clear" or "remove".
func (r Runtime) ControlServer(ctx context.Context, name, action string) (mcp.Raw, error) {
	return r.manageServer(ctx, action, name, nil)
}

// AuthorizeServer begins a server's OAuth sign-in. callbackID may be empty.
func (r Runtime) AuthorizeServer(ctx context.Context, name, callbackID string) (mcp.Raw, error) {
	var fields mcp.Object
	if callbackID != "" {
		fields.Set("callback_id", mcp.Quote(callbackID))
	}
	return r.manageServer(ctx, "authorize", name, fields)
}

const listVariables = "env_list"

// Variables lists the names of a server's variables.
func (r Runtime) Variables(ctx context.Context, server string) (mcp.Raw, error) {
	return r.manageServer(ctx, listVariables, server, nil)
}

// SetVariable sets one of a server's variables. No error quotes the value.
func (r Runtime) SetVariable(ctx context.Context, server, key, value string) (mcp.Raw, error) {
	answer, err := r.changeVariable(ctx, "env_set", server, key, mcp.Object{{Name: "value", Value: mcp.Quote(value)}})
	return answer, redactValue(err, value)
}

// redactValue ends a node's error where it starts to quote the value, whose rest it may have escaped or cut.
func redactValue(err error, value string) error {
	const minPrefix = 6 // fewer bytes occur in any sentence
	refusal, coded := errors.AsType[*fault.Error](err)
	value = strings.TrimSpace(value)
	if !coded || len(value) < minPrefix {
		return err
	}
	if before, _, quoted := strings.Cut(refusal.Message, value[:minPrefix]); quoted {
		return fault.New(refusal.Code, "%s... (the rest would show the value)", before)
	}
	return err
}

// UnsetVariable removes one of a server's variables.
func (r Runtime) UnsetVariable(ctx context.Context, server, key string) (mcp.Raw, error) {
	return r.changeVariable(ctx, "env_unset", server, key, nil)
}

func (r Runtime) changeVariable(ctx context.Context, action, server, key string, fields mcp.Object) (mcp.Raw, error) {
	if err := mcpconfig.CheckVariable(key); err != nil {
		return nil, fault.At("key", fault.New(fault.InvalidArgument, "Nothing was sent: %v.", err))
	}
	fields.Set("key", mcp.Quote(key))
	return r.manageServer(ctx, action, server, fields)
}

// manageServer audits only names: a URL or a command may hold a key.
func (r Runtime) manageServer(ctx context.Context, action, name string, fields mcp.Object) (mcp.Raw, error) {
	if err := r.checkSegment("mcp", name); err != nil {
		return nil, err
	}
	fields.Set("action", mcp.Quote(action))
	fields.Set("name", mcp.Quote(name))
	request := call.RuntimeRequest{Method: http.MethodPost, Body: fields.JSON()}
	if action != listVariables {
		request.Change = "node.mcp." + action
		request.Subject = strings.TrimSpace(name + " " + fields.Text("key"))
	}
	return r.send(ctx, request, nil, "mcp")
}

func (r Runtime) get(ctx context.Context, query url.Values, segments ...string) (mcp.Raw, error) {
	return r.send(ctx, call.RuntimeRequest{Method: http.MethodGet}, query, segments...)
}

// send passes a request to the route that path spells, and does not wait for a node that is offline.
func (r Runtime) send(
	ctx context.Context, request call.RuntimeRequest, query url.Values, path ...string,
) (mcp.Raw, error) {
	parts, node, err := r.open()
	if err != nil {
		return nil, err
	}
	request.Target = runtimeRoot
	for _, segment := range path {
		if err := r.checkSegment(path[0], segment); err != nil {
			return nil, err
		}
		request.Target += "/" + url.PathEscape(segment)
	}
	maps.DeleteFunc(query, func(_ string, values []string) bool { return values[0] == "" })
	if len(query) > 0 {
		request.Target += "?" + query.Encode()
	}
	switch refusal := node.Refusal(); {
	case refusal != nil && refusal.Code == fault.NodeDisabled:
		return nil, refusal
	case !node.Link.Status().Online:
		return nil, fault.New(fault.NodeOffline,
			"The node %q is offline, and only it knows its tasks, Skills and MCP servers. "+
				"Nothing was sent; try again when it is back.", node.Record().Name)
	case len(request.Body) > maxRuntimeBody:
		return nil, fault.New(fault.RequestTooLarge,
			"A request to a node's runtime has at most %d KiB. Nothing was sent.", maxRuntimeBody>>10)
	}
	request.Node = node.ID
	return parts.Calls.CallRuntime(ctx, r.session.actor, request)
}

// checkSegment lets an agentlink's server have a name such as "io.github.owner/server", as editors write them.
// agentlink chooses the route before it decodes the name.
func (r Runtime) checkSegment(area, name string) error {
	if (area == "mcp" || area == wire.LogsArea) && !r.onAgentDock() {
		return CheckSegments(strings.Split(name, "/"))
	}
	return checkSegment(name)
}

// CheckSegments refuses the parts of a path that could lead to another route.
func CheckSegments(segments []string) (err error) {
	for _, segment := range segments {
		err = cmp.Or(err, checkSegment(segment))
	}
	return err
}

// checkSegment refuses a name that could lead to another of a node's routes. Escaping
// is not enough: an AgentDock gets the path decoded, and may decode it once more.
func checkSegment(name string) error {
	decoded, _ := url.PathUnescape(name) // what does not decode is taken as it is
	if traverses(name) || decoded != "" && traverses(decoded) || len(name) > maxSegment || !utf8.ValidString(name) ||
		strings.ContainsFunc(name, unicode.IsControl) {
		return fault.New(fault.InvalidArgument,
			"A name or id has 1 to %d bytes, is not only dots, and holds no slash, backslash or control character.",
			maxSegment)
	}
	return nil
}

func traverses(segment string) bool {
	return strings.ContainsAny(segment, `/\`) || strings.Trim(segment, ". ") == ""
}
