package cli

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/internal/mcp"
)

func pluginCommand() *cobra.Command {
	return cliutil.Group("plugin", "Write, install and manage plugins", pluginConfigCommand(), pluginRemoveCommand(),
		pluginNewCommand(), pluginInstallCommand(), pluginLogsCommand(),
		Command("list", "List the plugins, with the last output of any that fail", listPlugins, printPlugins),
		Command("restart PLUGIN", "Swap in a new process, without failing a call", controlPlugin, printPluginState),
		Command("enable PLUGIN", "Start a disabled plugin", controlPlugin, printPluginState),
		Command("disable PLUGIN", "Stop a plugin at once, and keep it stopped", controlPlugin, printPluginState),
	)
}

// controlPlugin takes the command's name for the action.
func controlPlugin(c *Context) (pluginhost.Info, error) {
	return api.ControlPlugin.Call(c, c.Client, c.Args[0], c.Cmd.Name())
}

func printPluginState(c *Context, plugin pluginhost.Info) {
	c.Printf("The plugin %s is %s.\n", plugin.Name, plugin.State)
}

func listPlugins(c *Context) ([]pluginhost.Info, error) {
	list, err := api.ListPlugins.Call(c, c.Client)
	return list.Plugins, err
}

func printPlugins(c *Context, plugins []pluginhost.Info) {
	header := []string{"NAME", "VERSION", "STATE", "PID", "RESTARTS", "STORED", "TOOLS"}
	c.Table(Rows(plugins, header, func(p pluginhost.Info) []string {
		stored := humanize.IBytes(uint64(p.StoredBytes))
		tools := strings.Join(p.Tools, ",")
		return []string{p.Name, p.Version, p.State, Positive(p.PID), strconv.Itoa(p.Restarts), stored, tools}
	}))
	if len(plugins) > 0 && plugins[0].Broker != 0 {
		c.Printf("\nThe plugins run on broker %v.\n", plugins[0].Broker)
	}
	for _, p := range plugins {
		if p.State == pluginhost.CrashLoop || p.State == pluginhost.Restarting {
			c.Printf("\n%s: %s\n", p.Name, cliutil.OneLine(cmp.Or(p.LastError, "it has just ended")))
			for _, line := range p.Log {
				c.Println("  |", cliutil.OneLine(line))
			}
		}
	}
}

func pluginRemoveCommand() *cobra.Command {
	var purge bool
	const short = "Uninstall a plugin, and keep its data"
	cmd := Command("remove PLUGIN", short, func(c *Context) (api.RemovedPlugin, error) {
		return api.RemovePlugin.WithQuery(url.Values{"purge": {strconv.FormatBool(purge)}}).Call(c, c.Client, c.Args...)
	}, func(c *Context, removed api.RemovedPlugin) {
		if removed.Purged {
			c.Printf("Removed %s and all its data.\n", removed.Name)
		} else {
			c.Printf("Removed %s. Its data is kept for a later install; --purge deletes it.\n", removed.Name)
		}
	})
	cmd.Flags().BoolVar(&purge, "purge", false, "also delete its storage, settings and credentials")
	return cmd
}

func pluginConfigCommand() *cobra.Command {
	var unset []string
	var confirmed bool
	const short = "Show or change a plugin's settings; a VALUE of - is read from standard input"
	cmd := Command("config PLUGIN [NAME=VALUE...]", short, func(c *Context) (hostcore.Settings, error) {
		settings, err := api.GetSettings.Call(c, c.Client, c.Args[0])
		if err != nil {
			return settings, err
		}
		changes, err := parseSettings(c.Cmd.InOrStdin(), mcp.AsObject(settings.Schema).Object("properties"), c.Args[1:])
		for _, name := range unset {
			changes[name] = mcp.Raw("null")
		}
		if err != nil || len(changes) == 0 {
			return settings, err
		}
		query := url.Values{"confirmed": {strconv.FormatBool(confirmed)}}
		settings, err = api.ChangeSettings.WithQuery(query).Send(c, c.Client, changes, c.Args[0])
		if fault.Is(err, fault.ConfirmationRequired) {
			err = fmt.Errorf("%w Nothing was changed; add --yes to go on", err)
		}
		return settings, err
	}, printSettings)
	cmd.Example = "  nexusd plugin config changes\n  nexusd plugin config changes keep=20\n" +
		"  nexusd plugin config my-plugin api_key=- < key.txt"
	cmd.Flags().StringSliceVar(&unset, "unset", nil, "return this `setting` to its default (repeatable)")
	cmd.Flags().BoolVar(&confirmed, "yes", false, "go on although the plugin warns, as when data would be deleted")
	return cmd
}

// parseSettings takes a value as text if its setting is a string, and as JSON otherwise.
func parseSettings(stdin io.Reader, properties mcp.Object, args []string) (map[string]mcp.Raw, error) {
	changes := map[string]mcp.Raw{}
	for i, arg := range args {
		name, text, ok := strings.Cut(arg, "=")
		if !ok {
			return changes, fmt.Errorf("setting %d is not NAME=VALUE", i+1) // it may be a secret, so it is not repeated
		}
		if text == "-" {
			data, err := readText(stdin)
			if err != nil {
				return changes, err
			}
			text = bareValue(os.Stderr, string(data))
			if text == "" { // as from a command that failed, which must not erase a stored secret
				return changes, fmt.Errorf("standard input holds no value for setting %d; --unset removes one", i+1)
			}
		}
		changes[name] = mcp.Raw(text)
		if strings.Contains(string(properties.Object(name).Get("type")), `"string"`) || !json.Valid([]byte(text)) {
			changes[name] = mcp.Quote(text)
		}
	}
	return changes, nil
}

func printSettings(c *Context, settings hostcore.Settings) {
	shown := map[string]string{}
	for name, value := range settings.Values {
		shown[name] = string(value)
	}
	for name, set := range settings.Secrets {
		shown[name] = "(secret, " + setOrNot(set) + ")"
	}
	properties := mcp.AsObject(settings.Schema).Object("properties")
	header := []string{"SETTING", "VALUE", "MEANING"}
	PrintList(c, slices.Sorted(maps.Keys(shown)), "This plugin has no settings.", header, func(name string) []string {
		return []string{name, shown[name], properties.Object(name).Text("description")}
	})
}

func setOrNot(set bool) string {
	if set {
		return "set"
	}
	return "not set"
}
