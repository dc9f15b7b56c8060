package main

import (
	"context"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/agentlink/internal/service"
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

// hostedRunCommand is what a service starts: run, in the folder and with the variables that install kept.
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
