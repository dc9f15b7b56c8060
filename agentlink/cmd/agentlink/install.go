package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/user"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/agentlink/internal/private"
	"github.com/nexusd/nexusd/agentlink/internal/service"
	"github.com/nexusd/nexusd/agentlink/internal/upstream"
	"github.com/nexusd/nexusd/internal/cliutil"
)

func installCommand(stateDir *string) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "install [flags] [-- COMMAND ARGS...]",
		Short: `Install and start a service that does what "agentlink run" would`,
		Long: "Install and start a service that does what \"agentlink run\" would with the same flags, in place of " +
			"an earlier one.\n" +
			"It is your own user's service. With sudo, and on Windows, it is a system service that runs as --user.",
		Example: strings.ReplaceAll(runExamples, " run ", " service install "),
	}
	configure := addRunFlags(cmd, stateDir)
	var runFlags []*pflag.Flag
	cmd.Flags().VisitAll(func(flag *pflag.Flag) { runFlags = append(runFlags, flag) })
	userName := cmd.Flags().String("user", "", "the `account` that a system service runs as (default: who typed sudo)")
	keep := cmd.Flags().StringSlice("keep-env", nil,
		"`names` of further variables whose present values the service gets")
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		spec := service.Spec{}
		if spec.User, err = serviceAccount(*userName); err != nil {
			return err
		}
		if spec.User != nil { // ~ and ${userHome} are the account's, not root's
			if err := os.Setenv("HOME", spec.User.HomeDir); err != nil {
				return err
			}
		}
		if spec.StateDir, err = filepath.Abs(stateDirOf(cmd, spec.User)); err != nil {
			return err
		}
		*stateDir = spec.StateDir
		config, err := configure(args)
		if err != nil {
			return err
		}
		if err := checkServiceConfig(config, spec.User, len(args) > 0); err != nil {
			return err
		}
		if spec.Command, err = serviceCommandLine(spec.StateDir, runFlags, args); err != nil {
			return err
		}
		if spec.Settings, err = captureSettings(config, *keep); err != nil {
			return err
		}
		spec.Password = func() (string, error) { return askPassword(spec.User.Username) }
		return install(cmd, spec)
	}
	return cmd
}

func install(cmd *cobra.Command, spec service.Spec) error {
	manager, err := service.NewManager()
	if err != nil {
		return err
	}
	installed, err := manager.Install(cmd.Context(), spec)
	if err != nil {
		return err
	}
	return cliutil.Print(cmd, installed, func(w io.Writer) {
		who := "you"
		if spec.User != nil {
			who = spec.User.Username
		}
		fmt.Fprintf(w,
			"Installed %s, and started it as %s.\n\"agentlink status\" tells whether it is online. Its log: %s\n",
			installed.Definition, who, installed.Logs)
		if installed.Note != "" {
			fmt.Fprintln(w, installed.Note)
		}
	})
}

// checkServiceConfig finds now what would otherwise show only in the service's log.
func checkServiceConfig(config agentlink.Config, account *user.User, hasCommand bool) error {
	if err := config.Check(); errors.Is(err, agentlink.ErrNotPaired) && account != nil {
		return fmt.Errorf("%w, as %s", err, account.Username)
	} else if err != nil {
		return err
	}
	if account != nil && private.OwnedByOther(config.StateDir, account) {
		return fmt.Errorf("%s does not belong to %s; pair as that user, or hand it over with chown -R", config.StateDir,
			account.Username)
	}
	for i, server := range config.Servers {
		err := upstream.Check(server)
		if err != nil && os.Getenv("SUDO_USER") != "" {
			err = fmt.Errorf(
				`%w; sudo drops your variables, which this keeps: sudo -E env "PATH=$PATH" agentlink service install`,
				err)
		}
		if err != nil && hasCommand && i == len(config.Servers)-1 {
			return err
		} else if err != nil {
			config.Log.Warn().Str("server", server.Name).Err(err).Msg("this MCP server will not start")
		}
	}
	return nil
}
