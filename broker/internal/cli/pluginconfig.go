package cli

import (
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"math"
	"net/http"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/internal/mcp"
)

func pluginConfigCommand(client *api.Client) *cobra.Command {
	var unset []string
	var sure bool
	cmd := &cobra.Command{
		Use:   "config PLUGIN [NAME=VALUE...]",
		Short: "Show or change a plugin's settings; a VALUE of - is read from standard input",
		Example: "  nexusd plugin config changes\n  nexusd plugin config changes keep=20\n  nexusd plugin config " +
			"my-plugin api_key=- < key.txt",
		Args: cliutil.Args(1, math.MaxInt),
		RunE: func(cmd *cobra.Command, args []string) error {
			path := pluginPath(args[0]) + "/settings"
			var settings hostcore.Settings
			if err := client.Do(cmd.Context(), http.MethodGet, path, nil, &settings); err != nil {
				return err
			}
			properties := mcp.AsObject(settings.Schema).Object("properties")
			changes, err := parseSettings(cmd.InOrStdin(), properties, args[1:])
			for _, name := range unset {
				changes[name] = mcp.Raw("null")
			}
			if err == nil && len(changes) > 0 {
				settings = hostcore.Settings{}
				err = client.Do(cmd.Context(), http.MethodPatch, fmt.Sprint(path, "?confirmed=", sure), changes,
					&settings)
			}
			if fault.Is(err, fault.ConfirmationRequired) {
				return fmt.Errorf("%w Nothing was changed; add --yes to go on", err)
			}
			if err != nil {
				return err
			}
			return cliutil.Print(cmd, settings, func(w io.Writer) { printSettings(w, settings, properties) })
		},
	}
	cmd.Flags().StringSliceVar(&unset, "unset", nil, "return this `setting` to its default (repeatable)")
	cmd.Flags().BoolVar(&sure, "yes", false, "go on although the plugin warns, as when data would be deleted")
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
			data, err := ReadText(stdin)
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

func printSettings(w io.Writer, settings hostcore.Settings, properties mcp.Object) {
	shown := map[string]string{}
	for name, value := range settings.Values {
		shown[name] = string(value)
	}
	for name, set := range settings.Secrets {
		shown[name] = map[bool]string{true: "(secret, set)", false: "(secret, not set)"}[set]
	}
	if len(shown) == 0 {
		fmt.Fprintln(w, "This plugin has no settings.")
		return
	}
	rows := [][]string{{"SETTING", "VALUE", "MEANING"}}
	for _, name := range slices.Sorted(maps.Keys(shown)) {
		rows = append(rows, []string{name, shown[name], properties.Object(name).Text("description")})
	}
	Table(w, rows)
}
