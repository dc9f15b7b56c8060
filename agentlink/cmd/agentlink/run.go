package main

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/gctune"
	"github.com/nexusd/nexusd/internal/home"
	"github.com/nexusd/nexusd/internal/sysdir"
	"github.com/nexusd/nexusd/internal/wire"
)

const runExamples = `  agentlink run --share ~/Documents
  agentlink run --mcp-config ~/.cursor/mcp.json
  agentlink run -- npx -y @modelcontextprotocol/server-filesystem ~/notes`

// commandServer names the server that is given after "--".
const commandServer = "default"

func runCommand(stateDir *string) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "run [flags] [-- COMMAND ARGS...]",
		Short:   "Link to the broker and serve tools until stopped",
		Example: runExamples,
	}
	configure := addRunFlags(cmd, stateDir)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if err := sysdir.Of("agentlink").CheckUser(*stateDir, "--state-dir"); err != nil {
			return err
		}
		config, err := configure(args)
		if err != nil {
			return err
		}
		warnAboutRisks(config)
		reload := make(chan os.Signal, 1)
		signal.Notify(reload, syscall.SIGHUP)
		config.Reload = reload
		defer gctune.Start(12 << 20)()
		return agentlink.Run(cmd.Context(), config)
	}
	return cmd
}

// addRunFlags adds the flags of "run", and returns the function that makes a Config of them.
func addRunFlags(cmd *cobra.Command, stateDir *string) func(args []string) (agentlink.Config, error) {
	config := agentlink.Config{Version: cliutil.Version(version)}
	var configFiles []string
	var isolation string
	var showStderr bool
	flags := cmd.Flags()
	flags.StringArrayVar(&config.Shares, "share", nil,
		"offer a `folder` for listing, reading and download (repeatable)")
	flags.StringArrayVar(&config.WriteShares, "share-write", nil,
		"offer a `folder` as --share does, and also for writing and upload (repeatable)")
	flags.BoolVar(&config.ShareHidden, "share-hidden", false,
		"also let hidden files and folders be read, such as .ssh and .env")
	flags.StringVar(&isolation, "isolation", "",
		`"credential" gives each credential its own process of the command after "--"`)
	flags.StringArrayVar(&configFiles, "mcp-config", nil,
		"attach the MCP servers in an editor's `file`, and follow its changes (repeatable)")
	flags.StringVar(&config.Transport, "transport", wire.TransportTCP,
		"tcp, or quic for calls over links that roam or drop out")
	flags.BoolVar(&config.AllowRemoteManage, "allow-remote-manage", false,
		"let the broker add MCP servers and set their variables, and so run any program as this user")
	flags.BoolVar(&showStderr, "server-stderr", false,
		"show what MCP servers write to stderr, which may include tool arguments")
	cliutil.AddLogFlag(cmd, "info")
	return func(args []string) (_ agentlink.Config, err error) {
		if len(args) > 0 && cmd.ArgsLenAtDash() != 0 {
			return config, fmt.Errorf(
				`unexpected argument %q: a folder goes after --share, and a server's command after "--"`, args[0])
		}
		config.StateDir = *stateDir
		if config.Log, err = cliutil.Logger(cmd); err != nil {
			return config, err
		}
		// These hold keys, and --share ~ would reach them.
		config.Private = slices.Concat(cliutil.UsualDirs("agentlink"), cliutil.UsualDirs("nexusd"),
			[]string{cliutil.LoginDir()})
		for _, path := range configFiles {
			if path != "" {
				config.ConfigFiles = append(config.ConfigFiles, home.Expand(path))
			}
		}
		if len(args) > 0 {
			server := mcpconfig.Server{
				Name: commandServer, Command: args[0], Args: args[1:], Isolation: mcpconfig.Isolation(isolation),
			}
			if err := server.Isolation.Check(); err != nil {
				return config, fmt.Errorf(`the command after "--": %w`, err)
			}
			config.Servers = append(config.Servers, server)
		} else if isolation != "" {
			return config, errors.New(
				`--isolation is for a command after "--"; in --mcp-config, give each entry its own "isolation"`)
		}
		if showStderr {
			config.ServerStderr = cmd.ErrOrStderr()
		}
		return config, nil
	}
}

func warnAboutRisks(config agentlink.Config) {
	if os.Geteuid() == 0 {
		config.Log.Warn().
			Msg("running as root: every tool and shared folder has root's rights; prefer an ordinary user")
	}
	if config.AllowRemoteManage {
		config.Log.Warn().Msg("--allow-remote-manage: whoever controls the broker can run any program as this user")
	} else if len(config.Shares)+len(config.WriteShares)+len(config.Servers)+len(config.ConfigFiles) == 0 {
		config.Log.Warn().Msg(`nothing is exposed: add --share, --mcp-config or a server's command after "--"`)
	}
}
