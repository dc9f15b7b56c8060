package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/url"
	"strings"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/mcp"
)

// runtimeRequest asks about a node's live runtime, and says how to show the answer.
type runtimeRequest struct {
	method string
	path   []string // below the node's own
	query  url.Values
	body   any
	// list names the member that --json prints in place of the whole answer.
	list  string
	print func(w io.Writer, answer mcp.Object)
}

// runtimeCommand takes the arguments that use names, of which the first is the node.
func runtimeCommand(client *api.Client, use, short string, build func(args []string) runtimeRequest) *cobra.Command {
	count := len(strings.Fields(use)) - 1
	cmd := &cobra.Command{
		Use: use, Short: short, Args: cliutil.Args(count, count),
		RunE: func(cmd *cobra.Command, args []string) error { return build(args[1:]).run(cmd, client, args[0]) },
	}
	if cmd.Name() == "list" {
		cmd.Aliases = []string{"ls"}
	}
	return cmd
}

func (r runtimeRequest) run(cmd *cobra.Command, client *api.Client, node string) error {
	target := "/v1/nodes/" + url.PathEscape(node)
	for _, segment := range r.path {
		if err := api.CheckSegment(segment); err != nil { // the broker would redirect some of these
			return err
		}
		target += "/" + url.PathEscape(segment)
	}
	var raw json.RawMessage
	if err := client.Do(cmd.Context(), r.method, target+"?"+r.query.Encode(), r.body, &raw); err != nil {
		return errors.New(oneLine(err.Error())) // the words may be the node's
	}
	answer := mcp.AsObject(raw)
	if r.list != "" {
		raw = mcp.Array(answer.Array(r.list))
	}
	return cliutil.Print(cmd, mcp.Raw(approval.Legible(raw)), func(w io.Writer) { r.print(w, answer) })
}

// field returns a member as text, whatever its type.
func field(object mcp.Object, name string) string {
	value := object.Get(name)
	if mcp.Absent(value) || mcp.Kind(value) == '"' {
		return mcp.Unquote(value)
	}
	return string(value)
}

// printRows prints a row for each item, or none if there are no items.
func printRows(w io.Writer, items []mcp.Raw, none string, header []string, row func(mcp.Object) []string) {
	if len(items) == 0 {
		fmt.Fprintln(w, none)
		return
	}
	rows := [][]string{header}
	for _, item := range items {
		rows = append(rows, row(mcp.AsObject(item)))
	}
	Table(w, rows)
}

// printFields prints those of the named members that have a value.
func printFields(w io.Writer, object mcp.Object, names ...string) {
	var rows [][]string
	for _, name := range names {
		if value := field(object, name); value != "" {
			rows = append(rows, []string{strings.ReplaceAll(name, "_", " ") + ":", value})
		}
	}
	Table(w, rows)
}

// printDocument drops carriage returns, with which a line could hide its own start.
func printDocument(w io.Writer, text string) {
	fmt.Fprintln(w, strings.TrimSuffix(strings.ReplaceAll(cliutil.Printable(text), "\r", ""), "\n"))
}

func saying(format string, args ...any) func(io.Writer, mcp.Object) {
	return func(w io.Writer, _ mcp.Object) { fmt.Fprintf(w, format+"\n", args...) }
}
