package console

import (
	"context"
	"regexp"
	"strings"
	"time"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/sdk/page"
)

func showServerForm(n nodeRequest) error {
	_, kept, _ := parseSources(n.PostFormValue("sources"))
	return n.show("serverform.html",
		nodePage{nodeRequest: n, Content: map[string]any{"ByURL": n.Query("by") == "url", "Sources": kept}})
}

func addServer(n nodeRequest) error {
	server, err := n.readServerForm()
	if err == nil {
		_, err = n.change(func(ctx context.Context) (mcp.Raw, error) { return n.runtime().AddServer(ctx, server) })
	}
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
