package cli

import (
	"cmp"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
)

func pairCommand() *cobra.Command {
	var request api.PairingRequest
	cmd := Command("pair", "Make a one-time code that pairs a machine", func(c *Context) (admin.Pairing, error) {
		request.User = c.userFlag()
		return api.CreatePairingCode.Send(c, c.Client, request)
	}, printPairing)
	cmd.Flags().BoolVar(&request.Trust, "trust", false,
		`let an AgentDock node rewrite shared data and use private notes, as "node allow --all" does`)
	return withUserFlag(cmd, "pair a node of this `user`")
}

func printPairing(c *Context, pairing admin.Pairing) {
	c.Printf("On the machine to connect, run this before %s. It works once.\n\n  %s\n",
		pairing.ExpiresAt.Local().Format("15:04 MST"), pairing.Command)
	c.Printf("\nOr, if it runs AgentDock:\n\n  %s\n", pairing.AgentDockCommand)
	if pairing.CAPin != "" {
		c.Println("\nAgentDock takes no pin, so that machine must first trust tls/ca.pem of the broker's " +
			"data directory.")
	}
	if len(pairing.Permissions) > 0 {
		c.Printf("\nAn AgentDock node that uses this code gets: %s.\n", strings.Join(pairing.Permissions, ", "))
	}
}

func nodeCommand() *cobra.Command {
	rename := func(c *Context) (fleet.Info, error) { return changeNode(c, fleet.Change{Name: &c.Args[1]}) }
	disable := func(c *Context) (fleet.Info, error) { return changeNode(c, fleet.Change{Enabled: new(false)}) }
	enable := func(c *Context) (fleet.Info, error) { return changeNode(c, fleet.Change{Enabled: new(true)}) }
	describe := func(c *Context) (fleet.Info, error) { return changeNode(c, fleet.Change{Description: &c.Args[1]}) }
	share := func(c *Context) (fleet.Info, error) { return changeNode(c, fleet.Change{Shared: new(true)}) }
	unshare := func(c *Context) (fleet.Info, error) { return changeNode(c, fleet.Change{Shared: new(false)}) }
	return cliutil.Group("node", "List and manage nodes, by id or name", nodeAllowCommand(), nodeTagCommand(),
		Command("list", "List the nodes, and what is wrong with their servers and tools", listNodes, printNodes),
		Command("rename NODE NAME", "Rename a node", rename, printNodeAfter("Renamed to")),
		Command("describe NODE TEXT", `Tell models what a node is for; "" removes the description`, describe,
			printNodeAfter("Changed the description of")),
		Command("disable NODE", "Close a node's link and hide it until it is enabled", disable,
			printNodeAfter("Disabled")),
		Command("enable NODE", "Let a disabled node link again", enable, printNodeAfter("Enabled")),
		Command("share NODE", "Open a user's node to admins, and to members who have it in their reach", share,
			printNodeAfter("Shared")),
		Command("unshare NODE", "Leave a node to its own user alone", unshare, printNodeAfter("Stopped sharing")),
		Command("remove NODE", "Close a node's link and forget it, with its device token", Call(api.RemoveNode),
			printNodeAfter("Removed")),
	)
}

func changeNode(c *Context, change fleet.Change) (fleet.Info, error) {
	return api.ChangeNode.Send(c, c.Client, change, c.Args[0])
}

func printNodeAfter(words string) func(*Context, fleet.Info) {
	return func(c *Context, node fleet.Info) { c.Printf("%s %q (%s).\n", words, node.Name, node.ID) }
}

func nodeTagCommand() *cobra.Command {
	var remove bool
	const short = "Add tags to a node, for scopes such as --node tag:lab"
	cmd := Command("tag NODE TAG...", short, func(c *Context) (fleet.Info, error) {
		if remove {
			return changeNode(c, fleet.Change{RemoveTags: c.Args[1:]})
		}
		return changeNode(c, fleet.Change{AddTags: c.Args[1:]})
	}, printNodeAfter("Changed the tags of"))
	cmd.Flags().BoolVar(&remove, "remove", false, "remove the tags instead")
	return cmd
}

func nodeAllowCommand() *cobra.Command {
	var all, remove bool
	const short = "Grant permissions, such as recall.write, to an AgentDock node"
	cmd := Command("allow NODE [PERMISSION...]", short, func(c *Context) (node fleet.Info, _ error) {
		if all == (len(c.Args) > 1) {
			return node, errors.New(
				`give either permissions or --all; "nexusd plugin list --json" shows the permissions`)
		}
		if remove {
			return changeNode(c, fleet.Change{Disallow: c.Args[1:], DisallowAll: all})
		}
		return changeNode(c, fleet.Change{Allow: c.Args[1:], AllowAll: all})
	}, func(c *Context, node fleet.Info) {
		permissions := cmp.Or(strings.Join(node.Permissions, ", "), "none")
		c.Printf("The permissions of %q (%s): %s.\n", node.Name, node.ID, permissions)
	})
	cmd.Flags().BoolVar(&all, "all", false, "every permission that plugins now offer to nodes")
	cmd.Flags().BoolVar(&remove, "remove", false, "take the permissions back instead")
	return cmd
}

func listNodes(c *Context) ([]fleet.Info, error) {
	list, err := api.ListNodes.Call(c, c.Client)
	return list.Nodes, err
}

func printNodes(c *Context, nodes []fleet.Info) {
	header := []string{"NAME", "ID", "STATE", "LINK", "PLATFORM", "TOOLS", "TAGS", "ALLOWED"}
	nodeUsers.printList(c, nodes, `No node is paired yet. "nexusd pair" adds one.`, header, nodeRow)
	var remarks []string
	for _, node := range nodes {
		remarks = append(remarks, nodeRemarks(node)...)
	}
	if len(remarks) > 0 {
		c.Printf("\n%s\n", strings.Join(remarks, "\n"))
	}
}

func nodeRow(node fleet.Info) []string {
	state := "offline"
	var link string
	switch {
	case node.UserDisabled:
		state = "user disabled"
	case !node.Enabled:
		state = "disabled"
	case node.Online:
		state = "online"
		roundTrip := time.Duration(node.RoundTripMS * float64(time.Millisecond))
		link = fmt.Sprintf("%s %s", node.Transport, roundTrip.Round(100*time.Microsecond))
	}
	return []string{
		node.Name, node.ID, state, link, strings.Trim(node.OS+"/"+node.Arch, "/"), strconv.Itoa(len(node.Tools)),
		strings.Join(node.Tags, ","), strings.Join(node.Permissions, ","),
	}
}

func nodeRemarks(node fleet.Info) (remarks []string) {
	add := func(format string, args ...any) {
		remarks = append(remarks, node.Name+": "+cliutil.OneLine(fmt.Sprintf(format, args...)))
	}
	if node.Description != "" {
		add("%s", node.Description)
	}
	if node.Warning != "" {
		add("%s", node.Warning)
	}
	for _, server := range node.Servers {
		if server.Error != "" && node.Online {
			add("server %q is down: %s", server.Name, server.Error)
		}
		if server.Warning != "" && node.Online {
			add("server %q: %s", server.Name, server.Warning)
		}
	}
	for _, tool := range node.Rejected {
		if !tool.Central {
			add("tool %q is set aside: %s", tool.Tool, tool.Reason)
		}
	}
	return remarks
}
