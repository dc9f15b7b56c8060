package cli

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"
	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/termtext"
)

func toolCommand() *cobra.Command {
	set := func(edit catalog.Edit) func([]string) catalog.Edit {
		return func([]string) catalog.Edit { return edit }
	}
	describe := editToolCommand("describe TOOL TEXT", "Replace a tool's description; an empty TEXT restores its own",
		func(args []string) catalog.Edit { return catalog.Edit{Description: &args[1]} })
	describe.Example = "  nexusd tool describe search 'Searches the family wiki.'\n  nexusd tool describe search ''"
	return cliutil.Group("tool", "List, hide, rename, describe and feature tools, and accept their changes",
		Command("list",
			"List every tool, with its size, nodes, calls in the last day and state", listTools, printTools),
		editToolCommand("hide TOOL", "Take a tool off every list, and refuse its calls",
			set(catalog.Edit{Hidden: new(true)})),
		editToolCommand("unhide TOOL", "Offer a hidden tool again", set(catalog.Edit{Hidden: new(false)})),
		editToolCommand("feature TOOL", "Put a tool in the compact list, and never leave it out of the full one",
			set(catalog.Edit{Featured: new(true)})),
		editToolCommand("unfeature TOOL", "Stop featuring a tool", set(catalog.Edit{Featured: new(false)})),
		editToolCommand("rename TOOL NEW", "Rename a tool on /mcp; every credential keeps the access that it had",
			func(args []string) catalog.Edit { return catalog.Edit{Name: &args[1]} }),
		describe,
		Command("changes", "Show how tools' definitions differ from those that were accepted", listToolChanges,
			printToolChanges),
		acceptCommand(),
		withUserFlag(Command("preview CREDENTIAL", "Show the tools that a token (by id or name) or a grant is offered",
			callOfUser(api.PreviewTools), printPreview), whoseToken))
}

func listTools(c *Context) ([]admin.ToolInfo, error) {
	list, err := api.ListCatalog.Call(c, c.Client)
	return list.Tools, err
}

func printTools(c *Context, tools []admin.ToolInfo) {
	header := []string{"NAME", "SERVER", "NODES", "SIZE", "CALLS", "STATE"}
	c.Table(Rows(tools, header, func(t admin.ToolInfo) []string {
		return []string{
			t.Name, nameSome(t.Servers, len(t.Servers)), nameSome(t.Nodes, t.NodeCount), size(t.Bytes),
			Positive(t.Calls), toolState(t),
		}
	}))
}

func size(bytes int) string { return humanize.IBytes(uint64(bytes)) }

// nameSome names the first few of count things.
func nameSome(names []string, count int) string {
	names = names[:min(len(names), 3)]
	if more := count - len(names); more > 0 {
		return fmt.Sprintf("%s and %d more", strings.Join(names, ","), more)
	}
	return strings.Join(names, ",")
}

func toolState(t admin.ToolInfo) string {
	var states []string
	add := func(holds bool, state string) {
		if holds {
			states = append(states, state)
		}
	}
	add(t.Hidden, "hidden")
	add(t.Featured, "featured")
	add(t.Description != "", "described")
	add(t.Changed, "changed")
	add(t.Withheld, "withheld")
	add(t.LeftOut, "left out")
	return strings.Join(states, ", ")
}

func editToolCommand(use, short string, edit func(args []string) catalog.Edit) *cobra.Command {
	return Command(use, short, func(c *Context) (admin.ToolInfo, error) {
		return api.EditTool.Send(c, c.Client, edit(c.Args), c.Args[0])
	}, func(c *Context, tool admin.ToolInfo) { printTools(c, []admin.ToolInfo{tool}) })
}

func listToolChanges(c *Context) ([]admin.ToolChange, error) {
	list, err := api.ListToolChanges.Call(c, c.Client)
	return list.Changes, err
}

func printToolChanges(c *Context, changes []admin.ToolChange) {
	if len(changes) == 0 {
		c.Println("No tool has changed.")
	}
	for i, change := range changes {
		if i > 0 {
			c.Println()
		}
		heading := change.Name + " on " + nameSome(change.Nodes, change.NodeCount)
		if change.Server != "" {
			heading += fmt.Sprintf(", from the server %q", change.Server)
		}
		c.Println(cliutil.OneLine(heading))
		if change.Withheld {
			c.Println("It is withheld until you accept it.")
		}
		if change.Loosens {
			c.Println("It newly claims to be read-only or harmless, which does not count until you accept it.")
		}
		c.Printf("%sTo accept: nexusd tool accept --change %s %s\n", change.Diff, change.ID, asArgument(change.Name))
	}
}

// asArgument keeps a tool's name from being read as a flag, or by the shell.
func asArgument(name string) string {
	if termtext.PlainWord.MatchString(name) {
		return name
	}
	return "-- '" + strings.ReplaceAll(cliutil.OneLine(name), "'", `'\''`) + "'"
}

func acceptCommand() *cobra.Command {
	var id string
	cmd := Command("accept TOOL", "Accept a tool's changed definition", func(c *Context) (api.AcceptedTool, error) {
		var request api.AcceptRequest
		if c.Cmd.Flags().Changed("change") {
			request.ID = &id
		}
		return api.AcceptTool.Send(c, c.Client, request, c.Args...)
	}, func(c *Context, accepted api.AcceptedTool) {
		c.Printf("Accepted %s.\n", accepted.Name)
		if accepted.Waiting > 0 {
			c.Println(`It has changed in another way on other nodes; see "nexusd tool changes".`)
		}
	})
	cmd.Flags().StringVar(&id, "change", "", "accept only the change with this `id`, from \"nexusd tool changes\"")
	return cmd
}

func printPreview(c *Context, preview admin.ToolPreview) {
	tools := mcp.Object{{Name: "tools", Value: preview.Tools}}.Array("tools")
	c.Printf("%q is offered %s in %s on %s.\n\n",
		preview.Name, english.Plural(len(tools), "tool", ""), size(preview.Bytes), preview.Endpoint)
	c.Printf("Instructions: %s\n\n", cmp.Or(cliutil.OneLine(preview.Instructions), "none"))
	PrintList(c, tools, "Its scope allows no tool here.", []string{"NAME", "SIZE", "DESCRIPTION"},
		func(raw mcp.Raw) []string {
			tool := mcp.AsObject(raw)
			return []string{tool.Text("name"), size(len(raw)), catalog.Clip(tool.Text("description"), 80)}
		})
	if len(preview.Omitted) > 0 {
		c.Printf("\nLeft out for lack of room: %s.\n", cliutil.OneLine(toolset.Summarize(preview.Omitted)))
	}
}
