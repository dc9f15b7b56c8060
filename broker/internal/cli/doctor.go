package cli

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/service/doctor"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/diag"
	"github.com/nexusd/nexusd/internal/fault"
)

func doctorCommand(client *api.Client) *cobra.Command {
	var network broker.Network
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check the broker, its public URL and its nodes, and say how to mend what is wrong",
		Long: "Check the broker, its public URL and its nodes, and say how to mend what is wrong. " +
			"It exits with 1 if a check fails.\n\n" +
			"A running broker is checked with its own settings. " +
			"While none runs, give the network flags of \"nexusd serve\" to have those checked.",
		Args: cliutil.Args(0, 0),
	}
	cmd.Flags().SortFlags = false
	wait := cliutil.AddWaitFlag(cmd, "a node, a streamed event or an answer over UDP")
	networkFlags(cmd.Flags(), &network)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		// A broker that hangs still takes connections, so a quick question comes first.
		ctx, cancel := context.WithTimeout(cmd.Context(), diag.StepTimeout(*wait))
		defer cancel()
		err := client.Do(ctx, http.MethodGet, "/v1/owner", nil, new(json.RawMessage))
		var report diag.Report
		if _, answered := errors.AsType[*fault.Error](err); err != nil && !answered {
			report = stoppedBroker(client.DataDir, network).Examine(cmd.Context())
		} else if err := client.Do(cmd.Context(), http.MethodPost, "/v1/doctor", api.DoctorRequest{WaitMS: wait.Milliseconds()}, &report); err != nil {
			return err
		}
		return cliutil.PrintReport(cmd, report, "", report)
	}
	return cmd
}

func stoppedBroker(dataDir string, network broker.Network) doctor.Stopped {
	plan, err := network.Plan()
	stopped := doctor.Stopped{
		DataDir: dataDir, Invalid: err, PublicURL: plan.Public, TLSCert: network.TLSCert, TLSKey: network.TLSKey,
	}
	for _, address := range plan.Listen {
		stopped.Listen = append(stopped.Listen, doctor.Address(address))
	}
	return stopped
}
