package main

import (
	"context"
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

func serviceCommand(stateDir *string) *cobra.Command {
	return cliutil.Group("service", "Have the system start agentlink, and keep it running",
		installCommand(stateDir), uninstallCommand(stateDir), hostedRunCommand(stateDir))
}

func uninstallCommand(stateDir *string) *cobra.Command {
	var userName string
	cmd := &cobra.Command{
		Use: "uninstall", Short: "Stop and remove the service. The pairing stays.", Args: cliutil.Args(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			manager, err := service.NewManager()
			if err != nil {
				return err
			}
			if err := manager.Uninstall(cmd.Context()); err != nil {
				return err
			}
			if account, err := serviceAccount(userName); err == nil {
				*stateDir = stateDirOf(cmd, account)
			}
			if err := service.RemoveSettings(*stateDir); err != nil {
				return err
			}
			return cliutil.Print(cmd, map[string]bool{"removed": true}, func(w io.Writer) {
				fmt.Fprintln(w, "The service is stopped and removed. The pairing stays.")
			})
		},
	}
	cmd.Flags().StringVar(&userName, "user", "",
		"the `account` of a system service, whose kept variables are removed too (default: who typed sudo)")
	return cmd
}

// hostedRunCommand is what a service starts: "run", in the folder and with the variables that "install" saved.
func hostedRunCommand(stateDir *string) *cobra.Command {
	cmd := runCommand(stateDir)
	run := cmd.RunE
	cmd.Hidden = true
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return service.Host(cmd.Context(), func(ctx context.Context, logTo io.Writer) error {
			cmd.SetContext(ctx)
			cmd.SetErr(logTo)
			if err := restoreSettings(cmd, *stateDir); err != nil {
				return err
			}
			return run(cmd, args)
		})
	}
	return cmd
}

func restoreSettings(cmd *cobra.Command, stateDir string) error {
	log, err := cliutil.Logger(cmd)
	if err != nil {
		return err
	}
	settings, err := service.LoadSettings(stateDir)
	if err != nil {
		return err
	}
	for name, value := range settings.Env {
		if err := os.Setenv(name, value); err != nil {
			return fmt.Errorf("the variable %q: %w", name, err)
		}
	}
	if err := os.Chdir(settings.Dir); err != nil {
		log.Warn().Err(err).
			Msg("cannot enter the folder from which the service was installed; a server's relative paths will not work")
	}
	return nil
}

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
