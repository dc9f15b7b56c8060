package console

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/internal/cmdline"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/lazyregexp"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/sdk/page"
)

func showServerForm(n nodeRequest) error {
	_, kept, _ := parseSources(n.PostFormValue("sources"))
	n.Content = map[string]any{"ByURL": n.Query("by") == "url", "Sources": kept, "Was": map[string]string{}}
	return n.show("serverform.html", n)
}

// serverFields is what the form shows of a server. Its URL is left out, since agentlink does not tell all of it.
func serverFields(server mcpconfig.Dynamic) map[string]string {
	fields := map[string]string{
		"description": strings.TrimSpace(plainLines(server.Description)),
		"cwd":         server.Cwd, "isolation": "", "timeout": "", "sources": "",
		"command": cmdline.Join(append([]string{server.Command}, server.Args...)),
	}
	if server.Isolation == "credential" {
		fields["isolation"] = string(server.Isolation)
	}
	if server.TimeoutMS > 0 {
		fields["timeout"] = strconv.FormatFloat(float64(server.TimeoutMS)/1000, 'f', -1, 64)
	}
	for _, sources := range []map[string]string{server.HeaderEnv, server.EnvFromEnv} {
		for _, target := range slices.Sorted(maps.Keys(sources)) {
			fields["sources"] += target + "=" + sources[target] + "\n"
		}
	}
	return fields
}

// showServerEditor asks the node only when the form is opened, so that a refused form needs no node to come back.
func showServerEditor(n nodeRequest) error {
	if n.nodeUnchanged(n.Node) {
		return nil
	}
	was := map[string]string{}
	_, sources, _ := parseSources(n.PostFormValue("sources"))
	if n.Method == http.MethodPost {
		_ = json.Unmarshal([]byte(n.PostFormValue("was")), &was) // editServer has refused a damaged one
	} else {
		ctx, cancel := n.withTimeout(n.Context())
		defer cancel()
		answer, err := n.runtime().Server(ctx, n.Query("name"))
		if err != nil {
			return err
		}
		var server mcpconfig.Dynamic
		_ = json.Unmarshal(mcp.AsObject(answer).Get("config"), &server) // what is of another type reads as empty
		was = serverFields(server)
		was["url"], sources = server.URL, was["sources"]
	}
	n.Content = map[string]any{
		"Editing": n.Query("name"), "ByURL": was["url"] != "", "Sources": sources, "Was": was,
		"Opened": string(mcp.Encode(was)),
	}
	return n.show("serverform.html", n)
}

// editServer sends only what differs from the form as it was opened, so that it undoes no other edit.
func editServer(ctx context.Context, n nodeRequest) error {
	var was map[string]string
	if json.Unmarshal([]byte(n.PostFormValue("was")), &was) != nil {
		return errBadForm
	}
	server, err := n.readServerForm(was["url"] != "")
	if err := cmp.Or(err, n.admit(&server)); err != nil {
		return err
	}
	now := serverFields(server)
	var change mcpconfig.Change
	for name, take := range map[string]func(){
		"description": func() { change.Description = &server.Description },
		"cwd":         func() { change.Cwd = &server.Cwd },
		"isolation":   func() { change.Isolation = &server.Isolation },
		"timeout":     func() { change.TimeoutMS = &server.TimeoutMS },
		"command":     func() { change.Command, change.Args = &server.Command, &server.Args },
		"sources":     func() { change.HeaderEnv, change.EnvFromEnv = &server.HeaderEnv, &server.EnvFromEnv },
	} {
		if now[name] != was[name] {
			take()
		}
	}
	// In JSON nil would mean "as it is".
	server.Args = append([]string{}, server.Args...)
	for _, sources := range []*map[string]string{&server.HeaderEnv, &server.EnvFromEnv} {
		if *sources == nil {
			*sources = map[string]string{}
		}
	}
	if server.URL != "" {
		change.URL = &server.URL
	}
	notice := "The server is saved."
	if change == (mcpconfig.Change{}) {
		notice = "Nothing was changed."
	}
	_, err = n.runtime().EditServer(ctx, n.Query("name"), change)
	return n.finish(atServerField(err), n.Link(serverPath, "name", n.Query("name")), notice)
}

// serverTerms are the labels of what a node's errors call by their names in JSON.
var serverTerms = strings.NewReplacer(`"cwd"`, "folder", `"url"`, "URL", `"command"`, "command")

// namedServer is left out of the search for a field, since a server may be called "timeout".
var namedServer = lazyregexp.New(`(server|named) "[^"]*"`)

func atServerField(err error) error {
	refusal := aboutInput(err)
	if refusal == nil {
		return err
	}
	unnamed := fault.New(refusal.Code, "%s", namedServer.ReplaceAllString(refusal.Message, "$1"))
	at := page.FieldOf(atNamed(unnamed, `"cwd"`, "cwd", "timeout", "timeout", "variable", "sources", `"url"`, "url",
		`"command"`, "command", "description", "description", "name", "name"))
	if at == "" {
		return err
	}
	return page.At(at, fault.New(refusal.Code, "%s", serverTerms.Replace(refusal.Message)))
}

func addServer(ctx context.Context, n nodeRequest) error {
	server, err := n.readServerForm(n.Query("by") == "url")
	if err := cmp.Or(err, n.admit(&server)); err != nil {
		return err
	}
	_, err = n.runtime().AddServer(ctx, server)
	return n.finish(atServerField(err), n.Link(serverPath, "name", server.Name), "The server is added.")
}

func (r *request) readServerForm(byURL bool) (server mcpconfig.Dynamic, err error) {
	value := func(name string) string { return strings.TrimSpace(page.Text(r.Request, name)) }
	server = mcpconfig.Dynamic{
		Name: value("name"), Description: value("description"), Enabled: new(!r.Checked("disabled", "yes")),
	}
	server.Isolation = mcpconfig.Isolation(value("isolation"))
	if seconds := value("timeout"); seconds != "" {
		limit, err := time.ParseDuration(seconds + "s")
		if err != nil || limit < time.Millisecond {
			return server, page.At("timeout", fault.New(fault.InvalidArgument,
				"The time limit must be a number of seconds above zero, or empty."))
		}
		server.TimeoutMS = int(limit.Milliseconds())
	}
	sources, _, err := parseSources(value("sources"))
	if err != nil {
		return server, page.At("sources", err)
	}
	if byURL {
		server.URL = value("url")
		server.HeaderEnv = sources
		return server, nil
	}
	words, ok := cmdline.Split(value("command"))
	if !ok {
		return server, page.At("command",
			fault.New(fault.InvalidArgument, "The command has a quote that is not closed."))
	}
	if len(words) > 0 {
		server.Command, server.Args = words[0], words[1:]
	}
	server.Cwd = value("cwd")
	server.EnvFromEnv = sources
	return server, nil
}

var sourceLine = lazyregexp.New(`^([\w.-]+)\s*[:=]\s*(.*)$`)

// parseSources reads lines of "TARGET=VARIABLE". kept is the text less whatever
// stands in a variable's place and is no name, since that is likely its value.
func parseSources(text string) (sources map[string]string, kept string, err error) {
	sources = map[string]string{}
	for _, line := range splitList(text, "\r\n") {
		match := sourceLine.FindStringSubmatch(line)
		switch {
		case match == nil:
			err = errSource
		case mcpconfig.CheckVariable(match[2]) != nil:
			kept += match[1] + "=\n"
			err = errSource
		case sources[match[1]] != "":
			kept += line + "\n"
			err = fault.New(fault.InvalidArgument, "%.100s is on two lines. Remove one.", match[1])
		default:
			kept += line + "\n"
			sources[match[1]] = match[2]
		}
	}
	return sources, kept, err
}

var errSource = fault.New(fault.InvalidArgument,
	`Each line needs a name, "=" and the name of a variable, as in Authorization=WIKI_AUTH. `+
		"Set the variable's value once the server is added.")
