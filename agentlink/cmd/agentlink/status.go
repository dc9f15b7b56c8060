package main

import (
	"cmp"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/agentlink/cmdkit"
)

type status struct {
	NodeID    string `json:"node_id"`
	Name      string `json:"name"`
	Endpoint  string `json:"endpoint"`
	Online    bool   `json:"online"`
	Transport string `json:"transport,omitempty"`
	Problem   string `json:"problem,omitempty"`
}

func statusCommand(stateDir *string) *cobra.Command {
	return &cobra.Command{
		Use:   "status",
		Short: "Show this node's pairing, and whether the broker sees it online",
		Args:  cmdkit.Args(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			identity, err := agentlink.LoadIdentity(*stateDir)
			if err != nil {
				return err
			}
			seen, err := identity.Status(cmd.Context())
			s := status{
				NodeID: identity.NodeID, Name: cmp.Or(seen.Name, identity.Name), Endpoint: identity.Endpoint,
				Online: seen.Online, Transport: seen.Transport,
			}
			switch {
			case err != nil:
				s.Problem = err.Error()
			case !seen.Enabled:
				s.Problem = `the owner has disabled this node; "nexusd node enable" undoes that`
			case !seen.Online:
				s.Problem = `the broker answers, but this node has no link; start "agentlink run"`
			}
			return cmdkit.Print(cmd, s, func(w io.Writer) {
				state := "online over " + s.Transport
				if !s.Online {
					state = "offline: " + s.Problem
				}
				fmt.Fprint(w, cmdkit.Printable(fmt.Sprintf("Node    %s (%s)\nBroker  %s\nState   %s\n", s.Name, s.NodeID, s.Endpoint, state)))
			})
		},
	}
}
