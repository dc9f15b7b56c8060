// Command agentlink connects a machine's MCP servers and folders to a Nexusd broker.
package main

import (
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/sysdir"
	"github.com/nexusd/nexusd/internal/wire"
)

// version is set for a release, by -ldflags "-X main.version=...".
var version string

func main() {
	root := &cobra.Command{
		Use: "agentlink",
		Long: "agentlink connects this machine's MCP servers and folders to a Nexusd broker.\nIt dials out and " +
			"opens no port.",
	}
	stateDir := root.PersistentFlags().String("state-dir", cliutil.DefaultDir("agentlink"),
		"folder for the identity and published files")
	cliutil.AddJSONFlag(root)
	root.AddCommand(pairCommand(stateDir), runCommand(stateDir), statusCommand(stateDir), serviceCommand(stateDir))
	root.Version = cliutil.Version(version)
	cliutil.Complete(root, map[string]cliutil.Names{
		"--transport": cliutil.OneOf(wire.TransportTCP, wire.TransportQUIC), "--log-level": cliutil.LogLevels,
		"--isolation": cliutil.OneOf(string(mcpconfig.IsolationCredential), string(mcpconfig.IsolationNone)),
	})
	cliutil.Main(root, "AGENTLINK_", "state-dir")
}

func pairCommand(stateDir *string) *cobra.Command {
	var opts agentlink.PairOptions
	cmd := &cobra.Command{
		Use:   "pair --endpoint URL --code CODE",
		Short: "Pair this machine with a broker",
		Args:  cliutil.Args(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			if opts.Endpoint == "" || opts.Code == "" {
				return errors.New(
					`--endpoint and --code are needed: "nexusd pair" on the broker prints the whole command`)
			}
			opts.StateDir = *stateDir
			packaged := sysdir.Of("agentlink")
			if err := packaged.DropPrivileges(opts.StateDir); err != nil {
				return err
			}
			earlier, notPaired := agentlink.LoadIdentity(opts.StateDir)
			identity, err := agentlink.Pair(cmd.Context(), opts)
			if err != nil {
				return err
			}
			paired := map[string]string{
				"node_id": identity.NodeID, "name": identity.Name, "endpoint": identity.Endpoint,
			}
			return cliutil.Print(cmd, paired, func(w io.Writer) {
				fmt.Fprintf(w, "Paired with %s as %q (%s).\n", identity.Endpoint, identity.Name, identity.NodeID)
				if notPaired == nil {
					fmt.Fprintf(w, "This replaces the pairing as %q. On %s, run: nexusd node remove %s\n", earlier.Name,
						earlier.Endpoint, earlier.NodeID)
				}
				if packaged.Owns(opts.StateDir) {
					fmt.Fprintf(w, "\nNow choose what the system service offers. %s\n", packaged.HowToConfigure())
					return
				}
				fmt.Fprintf(w, "\nNow choose what to offer:\n%s\n", runExamples)
				fmt.Fprintln(w, "\nTo keep it running, write \"service install\" in place of \"run\".")
			})
		},
	}
	cmd.Flags().StringVar(&opts.Endpoint, "endpoint", "", "the broker's address")
	cmd.Flags().StringVar(&opts.Code, "code", "", `a one-time code from "nexusd pair"`)
	cmd.Flags().StringVar(&opts.Name, "name", "", "this node's name (default: the host name)")
	cmd.Flags().StringVar(&opts.CAPin, "ca-pin", "", "fingerprint of a self-signed broker's CA")
	return cmd
}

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
			heading = fmt.Sprintf("Node    %s (%s)\nBroker  %s\nState   %s\n", d.Name, d.NodeID, d.Endpoint, state)
			for _, share := range d.Shares {
				access := "read-only"
				if share.Writable {
					access = "writable"
				}
				heading += fmt.Sprintf("Share   %s (%s)\n", cliutil.OneLine(share.Path), access)
			}
			heading += "\n"
		}
		return cliutil.PrintReport(cmd, d, heading, d.Report)
	}
	return cmd
}
