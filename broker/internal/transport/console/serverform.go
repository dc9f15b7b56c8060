package console

import (
	"net/http"
	"regexp"
	"strings"
	"time"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/sdk/page"
)

func showServerForm(n nodeRequest) error {
	_, kept, _ := parseSources(n.PostFormValue("sources"))
	return n.show("serverform.html",
		nodePage{nodeRequest: n, Content: map[string]any{"ByURL": n.Query("by") == "url", "Sources": kept}})
}

func addServer(n nodeRequest) error {
	server, err := n.typedServer()
	if err == nil {
		_, err = n.alter(http.MethodPost, server, "mcp")
	}
	return n.done(err, n.Link(serverPath, "name", server.Name), "The server is added.")
}

func (v *request) typedServer() (server mcpconfig.Dynamic, err error) {
	typed := func(name string) string { return strings.TrimSpace(page.Text(v.Request, name)) }
	server = mcpconfig.Dynamic{
		Name: typed("name"), Description: typed("description"), Enabled: new(!v.Checked("disabled", "yes")),
	}
	server.Isolation = mcpconfig.Isolation(typed("isolation"))
	if seconds := typed("timeout"); seconds != "" {
		limit, err := time.ParseDuration(seconds + "s")
		if err != nil || limit < time.Millisecond {
			return server, fault.New(fault.InvalidArgument,
				"The time limit must be a number of seconds above zero, or empty.")
		}
		server.TimeoutMS = int(limit.Milliseconds())
	}
	sources, _, err := parseSources(typed("sources"))
	if err != nil {
		return server, err
	}
	if v.Query("by") == "url" {
		server.URL, server.HeaderEnv = typed("url"), sources
		return server, nil
	}
	words, err := splitCommand(typed("command"))
	if len(words) > 0 {
		server.Command, server.Args = words[0], words[1:]
	}
	server.Cwd, server.EnvFromEnv = typed("cwd"), sources
	return server, err
}

var sourceLine = regexp.MustCompile(`^([\w.-]+)\s*[:=]\s*(.*)$`)

// parseSources reads lines of "TARGET=VARIABLE". kept is the text less whatever
// stands in a variable's place and is no name, since that is likely its value.
func parseSources(text string) (sources map[string]string, kept string, err error) {
	sources = map[string]string{}
	for _, line := range splitList(text, "\r\n") {
		switch found := sourceLine.FindStringSubmatch(line); {
		case found == nil:
			err = errSource
		case mcpconfig.CheckVariable(found[2]) != nil:
			kept, err = kept+found[1]+"=\n", errSource
		case sources[found[1]] != "":
			kept, err = kept+line+"\n", fault.New(fault.InvalidArgument,
				"%.100s is on two lines. Remove one.", found[1])
		default:
			kept, sources[found[1]] = kept+line+"\n", found[2]
		}
	}
	return sources, kept, err
}

var errSource = fault.New(fault.InvalidArgument,
	`Each line needs a name, "=" and the name of a variable, as in Authorization=WIKI_AUTH. Set the variable's value once the server is added.`)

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
