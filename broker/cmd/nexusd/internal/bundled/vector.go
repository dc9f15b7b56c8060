package bundled

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/cli"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/plugins/vector"
	"github.com/nexusd/nexusd/sdk/vectors"
)

const (
	vectorPollInterval = 200 * time.Millisecond
	// vectorOutageTimeout lets a rebuild's watcher sit out a hiccup of the endpoint.
	vectorOutageTimeout = 10 * time.Second
)

func vectorCommand(client *api.Client) *cobra.Command {
	return cliutil.Group("vector", `Check and rebuild semantic search; set it up with "nexusd plugin config vector"`,
		vectorStatusCommand(client), vectorTestCommand(client), vectorRebuildCommand(client))
}

func vectorStatusCommand(client *api.Client) *cobra.Command {
	return &cobra.Command{
		Use: "status", Short: "Show how much of each source is embedded", Args: cliutil.Args(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			var overview vector.Overview
			if err := client.Do(cmd.Context(), http.MethodGet, vector.StatusPath, nil, &overview); err != nil {
				return err
			}
			return cliutil.Print(cmd, overview, func(w io.Writer) { printVectorOverview(w, overview) })
		},
	}
}

func printVectorOverview(w io.Writer, overview vector.Overview) {
	rows := [][]string{{"SOURCE", "STATE", "EMBEDDED", "MODEL", "DIMENSION", "UPDATED"}}
	var notes []string
	for _, s := range overview.Sources {
		dimension := map[bool]string{true: strconv.Itoa(s.Dimension)}[s.Dimension > 0]
		rows = append(rows, []string{
			s.Source, string(s.State), fmt.Sprintf("%d of %d", s.Items, s.Total), s.Model, dimension, s.UpdatedAt,
		})
		if s.Reason != "" && !slices.Contains(notes, s.Reason) {
			notes = append(notes, s.Reason)
		}
		if s.Refused > 0 {
			notes = append(notes, fmt.Sprintf("The endpoint refused sections in %d of the items of %s, such as: %s",
				s.Refused, s.Source, strings.Join(s.RefusedIDs, ", ")))
		}
	}
	cli.Table(w, rows)
	for _, note := range notes {
		fmt.Fprintf(w, "\n%s\n", cliutil.OneLine(note))
	}
}

func vectorTestCommand(client *api.Client) *cobra.Command {
	return endpointTestCommand(client,
		"Make one tiny call to the embeddings endpoint", vector.TestPath, func(r vector.TestResult) (bool, string) {
			if !r.OK {
				return false, r.Message
			}
			return true, fmt.Sprintf("%s %s gave %d dimensions in %d ms.", r.Message, cliutil.OneLine(r.Model), r.Dimension,
				r.LatencyMS)
		})
}

func vectorRebuildCommand(client *api.Client) *cobra.Command {
	var request vectors.RebuildRequest
	var noWait bool
	cmd := &cobra.Command{
		Use: "rebuild", Short: "Embed everything again; the broker goes on with it if you leave",
		Args: cliutil.Args(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			var overview vector.Overview
			err := client.Do(cmd.Context(), http.MethodPost, vector.RebuildPath, request, &overview)
			if err == nil && !noWait {
				bar := cli.NewProgress("Embedding")
				overview, err = awaitVectors(cmd.Context(), client, request.Source, bar)
				bar.Clear()
			}
			if err != nil {
				return err
			}
			return cliutil.Print(cmd, overview, func(w io.Writer) { printVectorOverview(w, overview) })
		},
	}
	cmd.Flags().StringVar(&request.Source, "source", "", "only this source: recall or workflow")
	cmd.Flags().StringVar(&request.Prefix, "prefix", "", "only the items whose path or ID starts with this")
	cmd.Flags().BoolVar(&noWait, "no-wait", false, "return as soon as the rebuild is on record")
	return cmd
}

// awaitVectors returns when the source is ready, or all are if it is empty.
func awaitVectors(ctx context.Context, client *api.Client, source string, bar *cli.Progress) (vector.Overview, error) {
	for lastAvailable := time.Now(); ; {
		var overview vector.Overview
		if err := client.Do(ctx, http.MethodGet, vector.StatusPath, nil, &overview); err != nil {
			return overview, err
		}
		overview.Sources = slices.DeleteFunc(overview.Sources, func(s vector.SourceStatus) bool {
			return source != "" && s.Source != source
		})
		if !slices.ContainsFunc(overview.Sources, func(s vector.SourceStatus) bool {
			return s.State == vectors.Unavailable
		}) {
			lastAvailable = time.Now()
		}
		items, total, ready := 0, 0, true
		for _, s := range overview.Sources {
			if s.Stalled || s.State == vectors.NotConfigured || time.Since(lastAvailable) > vectorOutageTimeout {
				return overview, fmt.Errorf("the rebuild of %s is held up, and goes on by itself once this is "+
					"put right: %s", s.Source, s.Reason)
			}
			items, total, ready = items+s.Items, total+s.Total, ready && s.State == vectors.Ready
		}
		if ready {
			return overview, nil
		}
		bar.Show(items, total)
		select {
		case <-ctx.Done():
			return overview, ctx.Err()
		case <-time.After(vectorPollInterval):
		}
	}
}
