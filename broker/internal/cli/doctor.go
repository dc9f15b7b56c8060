package cli

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/service/doctor"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/diag"
	"github.com/nexusd/nexusd/internal/fault"
)

const healthTimeout = 5 * time.Second

// healthCommand asks over the local socket on a broker's host, so it needs to know no port or certificate.
func healthCommand() *cobra.Command {
	const short = "Exit with 0 if the broker is ready, as a container's health check"
	return Command("health", short, func(c *Context) (map[string]bool, error) {
		timeout := fmt.Errorf("the broker did not answer within %v", healthTimeout)
		ctx, cancel := context.WithTimeoutCause(c, healthTimeout, timeout)
		defer cancel()
		return api.Readiness.Call(ctx, c.Client)
	}, func(c *Context, _ map[string]bool) {
		if remote := c.Client.Remote; remote != nil {
			c.Printf("The broker at %s is ready.\n", remote.URL)
		} else {
			c.Println("The broker is ready.")
		}
	})
}

func doctorCommand() *cobra.Command {
	var network broker.Network
	var cluster broker.Cluster
	var wait *time.Duration
	const short = "Check the broker, its public URL and its nodes, and say how to mend what is wrong"
	cmd := Action("doctor", short, func(c *Context) error {
		report, err := diagnose(c, network, cluster, *wait)
		if err != nil {
			return err
		}
		return cliutil.PrintReport(c.Cmd, report, "", report)
	})
	cmd.Long = short + ". It exits with 1 if a check fails.\n\nA running broker is checked with its own settings. " +
		`While none runs, give the network and cluster flags of "nexusd serve" to have those checked.`
	cmd.Flags().SortFlags = false
	wait = cliutil.AddWaitFlag(cmd, "a node, a streamed event or an answer over UDP")
	networkFlags(cmd.Flags(), &network)
	clusterFlags(cmd.Flags(), &cluster)
	return cmd
}

// diagnose has the broker check itself, or examines it from outside if it does not answer.
func diagnose(c *Context, network broker.Network, cluster broker.Cluster, wait time.Duration) (diag.Report, error) {
	// A broker that hangs still takes connections, so a quick request comes first.
	ctx, cancel := context.WithTimeout(c, diag.StepTimeout(wait))
	defer cancel()
	_, err := api.GetOwner.Call(ctx, c.Client)
	if _, answered := errors.AsType[*fault.Error](err); err == nil || answered {
		return api.RunDoctor.Send(c, c.Client, api.DoctorRequest{WaitMS: wait.Milliseconds()})
	}
	if c.Client.Remote != nil {
		return diag.Report{}, fmt.Errorf(`%w; on the broker's host, "nexusd doctor" can say why`, err)
	}
	plan, err := network.Plan()
	stopped := doctor.Stopped{
		DataDir: c.Client.DataDir, Invalid: err,
		DatabaseURL: cluster.DatabaseURL, SealingKeyFile: cluster.SealingKeyFile,
		PublicURL: plan.Public, TLSCert: network.TLSCert, TLSKey: network.TLSKey,
	}
	for _, address := range plan.Listen {
		stopped.Listen = append(stopped.Listen, doctor.Address(address))
	}
	return stopped.Examine(c), nil
}
