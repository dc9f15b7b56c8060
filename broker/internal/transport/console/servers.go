package console

import (
	"cmp"
	"context"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
	"github.com/nexusd/nexusd/sdk/page"
)

// locked reports an agentlink that runs without --allow-remote-manage.
func (o object) locked() bool { return o.Text("allow_remote_manage") == "false" }

func starting(server object) bool { return server.Status() == wire.ServerStarting }

func loadServers(ctx context.Context, n nodeRequest) (map[string]any, error) {
	got, err := asObject(n.runtime().Servers(ctx))
	servers, pager := paginate(n.request, got.List("servers"), 50)
	anyStarting := slices.ContainsFunc(servers, starting)
	return map[string]any{"Servers": servers, "Pager": pager, "Locked": got.locked(), "Starting": anyStarting}, err
}

func loadServer(ctx context.Context, n nodeRequest) (map[string]any, error) {
	got, err := asObject(n.runtime().Server(ctx, n.Query("name")))
	if err != nil {
		return nil, err
	}
	server := got.Object("server")
	content := map[string]any{
		"Server": server, "Config": got.Object("config"), "Locked": got.locked(), "Starting": starting(server),
	}
	environment, err := asObject(n.runtime().Variables(ctx, n.Query("name")))
	if err != nil {
		content["NoVariables"] = fault.Public(ctx, err)
	}
	content["Variables"] = environment.List("items")
	content["Key"] = suggestedKey(n.Query("key"), environment.List("items"))
	return content, nil
}

// From is where the content is loaded from, or empty for the page's own address. A refused form keeps the
// variable's name that way, unless the name may be a value in the wrong field.
func (n nodeRequest) From() string {
	key := strings.TrimSpace(n.PostFormValue("key"))
	if n.PostFormValue("do") == "set" && mcpconfig.CheckVariable(key) == nil {
		return n.with("key", key)
	}
	return ""
}

// suggestedKey is the name that was typed, or else the first that lacks a value.
func suggestedKey(typed string, variables []object) string {
	if mcpconfig.CheckVariable(typed) == nil {
		return typed
	}
	for _, variable := range variables {
		if variable.Text("configured") == "false" {
			return variable.Text("key")
		}
	}
	return ""
}

func controlServer(ctx context.Context, n nodeRequest) error {
	action := n.PostFormValue("do")
	_, err := n.runtime().ControlServer(ctx, n.Query("name"), action)
	switch action {
	case "refresh":
		return n.reload(err, "The server has listed its tools again.")
	case "remove":
		return n.finish(err, n.Link(serversPath), "The server is removed.")
	}
	return n.reload(err, "The server is "+action+"d.")
}

func authorizeServer(ctx context.Context, n nodeRequest) error {
	got, err := asObject(n.runtime().AuthorizeServer(ctx, n.Query("name"), n.PostFormValue("callback")))
	if err != nil {
		return err
	}
	n.Content = map[string]any{"Options": got.List("callback_options"), "Expires": got.Time("expires_at")}
	address, err := url.Parse(got.Text("authorization_url"))
	if err == nil && address.Host != "" && (address.Scheme == "https" || address.Scheme == "http") {
		n.Content["Address"] = got.Text("authorization_url")
		n.Content["Host"] = address.Host
	} else if len(got.List("callback_options")) == 0 {
		return fault.New(fault.InvalidResult, "The node gave no http or https address to sign in at.")
	}
	return n.show("authorize.html", n)
}

func setVariable(ctx context.Context, n nodeRequest) error {
	key := strings.TrimSpace(n.PostFormValue("key"))
	// A password field drops line breaks, so a value with several lines has a field of its own.
	line := page.Text(n.Request, "value")
	lines := page.Text(n.Request, "lines")
	value := strings.TrimSuffix(line+lines, "\n")
	unclear := strings.TrimSpace(value) == "" || line != "" && lines != ""
	if unclear && mcpconfig.CheckVariable(key) == nil { // a bad name, which SetVariable refuses, is reported first
		return fault.New(fault.InvalidArgument, "Nothing was sent: type the value into one of the two fields.")
	}
	if err := n.admit(&value); err != nil {
		return err
	}
	_, err := n.runtime().SetVariable(ctx, n.Query("name"), key, value)
	return n.reload(err, "The variable is set.")
}

func unsetVariable(ctx context.Context, n nodeRequest) error {
	_, err := n.runtime().UnsetVariable(ctx, n.Query("name"), n.PostFormValue("key"))
	return n.reload(err, "The variable is unset.")
}

func showServerForm(n nodeRequest) error {
	_, kept, _ := parseSources(n.PostFormValue("sources"))
	n.Content = map[string]any{"ByURL": n.Query("by") == "url", "Sources": kept}
	return n.show("serverform.html", n)
}

func addServer(ctx context.Context, n nodeRequest) error {
	server, err := n.readServerForm()
	if err := cmp.Or(err, n.admit(&server)); err != nil {
		return err
	}
	_, err = n.runtime().AddServer(ctx, server)
	return n.finish(err, n.Link(serverPath, "name", server.Name), "The server is added.")
}

func (r *request) readServerForm() (server mcpconfig.Dynamic, err error) {
	value := func(name string) string { return strings.TrimSpace(page.Text(r.Request, name)) }
	server = mcpconfig.Dynamic{
		Name: value("name"), Description: value("description"), Enabled: new(!r.Checked("disabled", "yes")),
	}
	server.Isolation = mcpconfig.Isolation(value("isolation"))
	if seconds := value("timeout"); seconds != "" {
		limit, err := time.ParseDuration(seconds + "s")
		if err != nil || limit < time.Millisecond {
			return server, fault.New(fault.InvalidArgument,
				"The time limit must be a number of seconds above zero, or empty.")
		}
		server.TimeoutMS = int(limit.Milliseconds())
	}
	sources, _, err := parseSources(value("sources"))
	if err != nil {
		return server, err
	}
	if r.Query("by") == "url" {
		server.URL = value("url")
		server.HeaderEnv = sources
		return server, nil
	}
	words, err := splitCommand(value("command"))
	if len(words) > 0 {
		server.Command, server.Args = words[0], words[1:]
	}
	server.Cwd = value("cwd")
	server.EnvFromEnv = sources
	return server, err
}

var sourceLine = regexp.MustCompile(`^([\w.-]+)\s*[:=]\s*(.*)$`)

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

var (
	commandWord = regexp.MustCompile(`(?:"[^"]*"|'[^']*'|[^\s"'])+`)
	quotedPart  = regexp.MustCompile(`"([^"]*)"|'([^']*)'`)
)

// splitCommand groups by quotes, and joins continued lines. Unlike a shell it keeps
// every other backslash, because the node may run Windows.
func splitCommand(line string) (words []string, err error) {
	line = strings.ReplaceAll(line, " \\\n", " ")
	if strings.TrimSpace(commandWord.ReplaceAllString(line, "")) != "" {
		return nil, fault.New(fault.InvalidArgument, "The command has a quote that is not closed.")
	}
	for _, word := range commandWord.FindAllString(line, -1) {
		words = append(words, quotedPart.ReplaceAllString(word, "$1$2"))
	}
	return words, nil
}
