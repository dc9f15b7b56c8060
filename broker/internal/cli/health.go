package cli

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
)

const healthTimeout = 5 * time.Second

// healthCommand asks over the local socket, so it needs to know no port or certificate.
func healthCommand(client *api.Client) *cobra.Command {
	return &cobra.Command{
		Use: "health", Short: "Exit with 0 if the broker is ready, as a container's health check",
		Args: cliutil.Args(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx, cancel := context.WithTimeoutCause(cmd.Context(), healthTimeout,
				fmt.Errorf("the broker did not answer within %v", healthTimeout))
			defer cancel()
			var answer map[string]any
			if err := client.Do(ctx, http.MethodGet, "/readyz", nil, &answer); err != nil {
				return err
			}
			return cliutil.Print(cmd, answer, func(w io.Writer) { fmt.Fprintln(w, "The broker is ready.") })
		},
	}
}
