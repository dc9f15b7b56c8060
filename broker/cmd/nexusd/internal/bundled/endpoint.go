package bundled

import (
	"errors"
	"fmt"
	"io"
	"net/http"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
)

// endpointTestCommand has a plugin try its model service. It prints the result also when it fails.
func endpointTestCommand[Result any](
	client *api.Client, short, path string, judge func(Result) (ok bool, message string),
) *cobra.Command {
	return &cobra.Command{
		Use: "test", Short: short, Args: cliutil.Args(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			var result Result
			if err := client.Do(cmd.Context(), http.MethodPost, path, nil, &result); err != nil {
				return err
			}
			ok, message := judge(result)
			err := cliutil.Print(cmd, result, func(w io.Writer) {
				if ok {
					fmt.Fprintln(w, message)
				}
			})
			if !ok {
				return errors.New(message)
			}
			return err
		},
	}
}
