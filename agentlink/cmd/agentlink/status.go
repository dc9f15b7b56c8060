package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/internal/cliutil"
)

func statusCommand(stateDir *string) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Check the way to the broker, and say how to mend what is wrong",
		Args:  cliutil.Args(0, 0),
	}
	wait := cliutil.AddWaitFlag(cmd, "an answer over UDP")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		d := agentlink.Diagnose(cmd.Context(), agentlink.DiagnoseOptions{StateDir: *stateDir, Wait: *wait})
		state := "offline"
		if d.Online {
			state = "online over " + d.Transport
		}
		var heading string
		if d.NodeID != "" {
			heading = fmt.Sprintf("Node    %s (%s)\nBroker  %s\nState   %s\n\n", d.Name, d.NodeID, d.Endpoint, state)
		}
		return cliutil.PrintReport(cmd, d, heading, d.Report)
	}
	return cmd
}
