package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
)

func pairCommand(client *api.Client) *cobra.Command {
	var request api.PairingRequest
	pair := &cobra.Command{
		Use:   "pair",
		Short: "Make a one-time code that pairs a machine",
		Args:  cliutil.Args(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			var pairing api.Pairing
			if err := client.Do(cmd.Context(), http.MethodPost, "/v1/pairing-codes", request, &pairing); err != nil {
				return err
			}
			return cliutil.Print(cmd, pairing, func(w io.Writer) {
				fmt.Fprintf(w, "On the machine to connect, run this before %s. It works once.\n\n  %s\n",
					pairing.ExpiresAt.Local().Format("15:04 MST"), pairing.Command)
				fmt.Fprintf(w, "\nOr, if it runs AgentDock:\n\n  %s\n", pairing.AgentDockCommand)
				if pairing.CAPin != "" {
					fmt.Fprintln(w,
						"\nAgentDock takes no pin, so that machine must first trust tls/ca.pem of the broker's "+
							"data directory.")
				}
				if len(pairing.Permissions) > 0 {
					fmt.Fprintf(w,
						"\nAn AgentDock node that uses this code gets: %s.\n", strings.Join(pairing.Permissions, ", "))
				}
			})
		},
	}
	pair.Flags().BoolVar(&request.Trust, "trust", false,
		"let an AgentDock node rewrite shared data and use private notes, as \"node allow --all\" does")
	return pair
}

func nodeAllowCommand(client *api.Client) *cobra.Command {
	var all, remove bool
	allow := &cobra.Command{
		Use: "allow NODE [PERMISSION...]", Short: "Grant permissions, such as recall.write, to an AgentDock node",
		Args: cliutil.Args(1, math.MaxInt),
		RunE: func(cmd *cobra.Command, args []string) error {
			if all == (len(args) > 1) {
				return errors.New(`give either permissions or --all; "nexusd plugin list --json" shows the permissions`)
			}
			change := fleet.Change{Allow: args[1:], AllowAll: all}
			if remove {
				change = fleet.Change{Disallow: args[1:], DisallowAll: all}
			}
			var node fleet.Info
			if err := client.Do(cmd.Context(), http.MethodPatch, "/v1/nodes/"+url.PathEscape(args[0]), change, &node); err != nil {
				return err
			}
			return cliutil.Print(cmd, node, func(w io.Writer) {
				fmt.Fprintf(w, "The permissions of %q (%s): %s.\n", node.Name, node.ID,
					cmp.Or(strings.Join(node.Permissions, ", "), "none"))
			})
		},
	}
	allow.Flags().BoolVar(&all, "all", false, "every permission that plugins now offer to nodes")
	allow.Flags().BoolVar(&remove, "remove", false, "take the permissions back instead")
	return allow
}

func nodeCommand(client *api.Client) *cobra.Command {
	// edit is a command that changes the node named by its first argument.
	edit := func(use, short string, least, most int, method, done string, change func(
		args []string,
	) any) *cobra.Command {
		return &cobra.Command{
			Use: use, Short: short, Args: cliutil.Args(least, most),
			RunE: func(cmd *cobra.Command, args []string) error {
				var node fleet.Info
				if err := client.Do(cmd.Context(), method, "/v1/nodes/"+url.PathEscape(args[0]), change(args[1:]), &node); err != nil {
					return err
				}
				return cliutil.Print(cmd, node, func(w io.Writer) {
					fmt.Fprintf(w, "%s %q (%s).\n", done, node.Name, node.ID)
				})
			},
		}
	}
	var untag bool
	tag := edit("tag NODE TAG...", "Add tags to a node, for scopes such as --node tag:lab", 2, math.MaxInt,
		http.MethodPatch, "Changed the tags of",
		func(tags []string) any {
			if untag {
				return fleet.Change{RemoveTags: tags}
			}
			return fleet.Change{AddTags: tags}
		})
	tag.Flags().BoolVar(&untag, "remove", false, "remove the tags instead")
	return group("node", "List and manage nodes, by id or name",
		nodeListCommand(client), nodeAllowCommand(client), tag,
		edit("rename NODE NAME", "Rename a node", 2, 2, http.MethodPatch, "Renamed to",
			func(args []string) any { return fleet.Change{Name: &args[0]} }),
		edit("disable NODE", "Close a node's link and hide it until it is enabled", 1, 1, http.MethodPatch, "Disabled",
			func([]string) any { return fleet.Change{Enabled: new(false)} }),
		edit("enable NODE", "Let a disabled node link again", 1, 1, http.MethodPatch, "Enabled",
			func([]string) any { return fleet.Change{Enabled: new(true)} }),
		edit("remove NODE",
			"Close a node's link and forget it, with its device token", 1, 1, http.MethodDelete, "Removed",
			func([]string) any { return nil }),
	)
}

func nodeListCommand(client *api.Client) *cobra.Command {
	return &cobra.Command{
		Use: "list", Aliases: []string{"ls"}, Short: "List the nodes, and what is wrong with their servers and tools",
		Args: cliutil.Args(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			var list api.NodeList
			if err := client.Do(cmd.Context(), http.MethodGet, "/v1/nodes", nil, &list); err != nil {
				return err
			}
			return cliutil.Print(cmd, list.Nodes, func(w io.Writer) { printNodes(w, list.Nodes) })
		},
	}
}

func printNodes(w io.Writer, nodes []fleet.Info) {
	if len(nodes) == 0 {
		fmt.Fprintln(w, `No node is paired yet. "nexusd pair" adds one.`)
		return
	}
	rows := [][]string{{"NAME", "ID", "STATE", "LINK", "PLATFORM", "TOOLS", "TAGS", "ALLOWED"}}
	var problems []string
	for _, node := range nodes {
		state, link := "offline", ""
		if !node.Enabled {
			state = "disabled"
		} else if node.Online {
			roundTrip := time.Duration(node.RoundTripMS * float64(time.Millisecond))
			state, link = "online", fmt.Sprintf("%s %s", node.Transport, roundTrip.Round(100*time.Microsecond))
		}
		platform := strings.Trim(node.OS+"/"+node.Arch, "/")
		rows = append(rows, []string{
			node.Name, node.ID, state, link, platform, strconv.Itoa(len(node.Tools)), strings.Join(node.Tags, ","),
			strings.Join(node.Permissions, ","),
		})
		problems = append(problems, nodeProblems(node)...)
	}
	Table(w, rows)
	if len(problems) > 0 {
		fmt.Fprintf(w, "\n%s\n", strings.Join(problems, "\n"))
	}
}

func nodeProblems(node fleet.Info) (problems []string) {
	add := func(format string, args ...any) {
		problems = append(problems, node.Name+": "+oneLine(fmt.Sprintf(format, args...)))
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
	return problems
}
