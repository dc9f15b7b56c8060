package cli

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
)

func pluginPath(name string) string { return "/v1/plugins/" + url.PathEscape(name) }

func pluginCommand(client *api.Client) *cobra.Command {
	control := func(action, short string) *cobra.Command {
		return &cobra.Command{
			Use: action + " PLUGIN", Short: short, Args: cliutil.Args(1, 1),
			RunE: func(cmd *cobra.Command, args []string) error {
				var plugin pluginhost.Info
				if err := client.Do(cmd.Context(), http.MethodPost, pluginPath(args[0])+"/"+action, nil, &plugin); err != nil {
					return err
				}
				return cliutil.Print(cmd, plugin, func(w io.Writer) {
					fmt.Fprintf(w, "The plugin %s is %s.\n", plugin.Name, plugin.State)
				})
			},
		}
	}
	return group("plugin", "Install and manage plugins",
		pluginInstallCommand(client), pluginListCommand(client), pluginConfigCommand(client),
		pluginRemoveCommand(client),
		control("restart", "Swap in a new process, without failing a call"),
		control("enable", "Start a disabled plugin"),
		control("disable", "Stop a plugin at once, and keep it stopped"),
	)
}

func pluginInstallCommand(client *api.Client) *cobra.Command {
	return &cobra.Command{
		Use:   "install FILE",
		Short: "Copy a plugin into the broker and start it, or upgrade it; it runs with the broker's rights",
		Args:  cliutil.Args(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			program, err := os.Open(args[0])
			if err != nil {
				return err
			}
			defer program.Close()
			if info, err := program.Stat(); err == nil && info.IsDir() {
				return fmt.Errorf("%s is a folder; build the plugin with go build, and name the program", args[0])
			}
			var plugin pluginhost.Info
			if err := client.Do(cmd.Context(), http.MethodPost, "/v1/plugins", program, &plugin); err != nil {
				return err
			}
			return cliutil.Print(cmd, plugin, func(w io.Writer) { printInstalled(w, plugin) })
		},
	}
}

func printInstalled(w io.Writer, plugin pluginhost.Info) {
	fmt.Fprintf(w, "Installed %s. It is running.\n", oneLine(plugin.Name+" "+plugin.Version))
	rows := [][]string{{"SHA-256", plugin.SHA256}}
	add := func(label string, items []string) {
		if len(items) > 0 {
			rows = append(rows, []string{label, strings.Join(items, ", ")})
		}
	}
	add("Tools", plugin.Tools)
	for _, route := range plugin.Routes {
		add("Route", []string{route.GetPattern() + " for " + strings.Join(route.GetCallers(), " and ")})
	}
	for _, endpoint := range plugin.Endpoints {
		add("MCP at", []string{endpoint.GetPath() + " for " + strings.Join(endpoint.GetCallers(), " and ")})
	}
	for _, permission := range plugin.Permissions {
		add("Permission", []string{plugin.Name + "." + permission.GetName() + ": " + permission.GetDescription()})
	}
	add("Calls tools", plugin.Uses.GetTools())
	add("Calls plugins", plugin.Uses.GetPlugins())
	Table(w, rows)
}

func pluginListCommand(client *api.Client) *cobra.Command {
	return &cobra.Command{
		Use: "list", Aliases: []string{"ls"}, Short: "List the plugins, with the last output of any that fail",
		Args: cliutil.Args(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			var list api.PluginList
			if err := client.Do(cmd.Context(), http.MethodGet, "/v1/plugins", nil, &list); err != nil {
				return err
			}
			return cliutil.Print(cmd, list.Plugins, func(w io.Writer) { printPlugins(w, list.Plugins) })
		},
	}
}

func printPlugins(w io.Writer, plugins []pluginhost.Info) {
	rows := [][]string{{"NAME", "VERSION", "STATE", "PID", "RESTARTS", "STORED", "TOOLS"}}
	for _, p := range plugins {
		pid := map[bool]string{true: strconv.Itoa(p.PID)}[p.PID > 0]
		rows = append(rows, []string{
			p.Name, p.Version, p.State, pid, strconv.Itoa(p.Restarts), humanize.IBytes(uint64(p.StoredBytes)),
			strings.Join(p.Tools, ","),
		})
	}
	Table(w, rows)
	for _, p := range plugins {
		if p.State == pluginhost.CrashLoop || p.State == pluginhost.Restarting {
			fmt.Fprintf(w, "\n%s: %s\n", p.Name, oneLine(cmp.Or(p.LastError, "it has just ended")))
			for _, line := range p.Log {
				fmt.Fprintln(w, "  |", oneLine(line))
			}
		}
	}
}

func pluginRemoveCommand(client *api.Client) *cobra.Command {
	var purge bool
	cmd := &cobra.Command{
		Use: "remove PLUGIN", Short: "Uninstall a plugin, and keep its data", Args: cliutil.Args(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			var removed map[string]any
			if err := client.Do(cmd.Context(), http.MethodDelete, pluginPath(args[0])+"?purge="+strconv.FormatBool(purge), nil, &removed); err != nil {
				return err
			}
			return cliutil.Print(cmd, removed, func(w io.Writer) {
				if purge {
					fmt.Fprintf(w, "Removed %s and all its data.\n", args[0])
				} else {
					fmt.Fprintf(w, "Removed %s. Its data is kept for a later install; --purge deletes it.\n", args[0])
				}
			})
		},
	}
	cmd.Flags().BoolVar(&purge, "purge", false, "also delete its storage, settings and credentials")
	return cmd
}
