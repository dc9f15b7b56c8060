package bundled

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/cmd/nexusd/internal/routes"
	"github.com/nexusd/nexusd/broker/internal/cli"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/plugins/vector"
	"github.com/nexusd/nexusd/sdk/vectors"
)

const (
	vectorPollInterval = 200 * time.Millisecond
	// vectorOutageTimeout is how long the endpoint may be unavailable before "rebuild" stops waiting.
	vectorOutageTimeout = 10 * time.Second
)

func vectorCommand() *cobra.Command {
	return cliutil.Group("vector", `Check and rebuild semantic search; set it up with "nexusd plugin config vector"`,
		cli.Command("status", "Show how much of each source is embedded", cli.Call(routes.GetVectorStatus),
			printVectorOverview),
		cli.Action("test", "Make one tiny call to the embeddings endpoint", testEmbeddings),
		vectorRebuildCommand())
}

func printVectorOverview(c *cli.Context, overview vector.Overview) {
	rows := [][]string{{"SOURCE", "STATE", "EMBEDDED", "MODEL", "DIMENSION", "UPDATED"}}
	var notes []string
	for _, s := range overview.Sources {
		embedded := fmt.Sprintf("%d of %d", s.Items, s.Total)
		dimension := cli.Positive(s.Dimension)
		rows = append(rows, []string{s.Source, string(s.State), embedded, s.Model, dimension, s.UpdatedAt})
		if s.Reason != "" && !slices.Contains(notes, s.Reason) {
			notes = append(notes, s.Reason)
		}
		if s.Refused > 0 {
			notes = append(notes, fmt.Sprintf("The endpoint refused sections in %d of the items of %s, such as: %s",
				s.Refused, s.Source, strings.Join(s.RefusedIDs, ", ")))
		}
	}
	c.Table(rows)
	for _, note := range notes {
		c.Printf("\n%s\n", cliutil.OneLine(note))
	}
}

func testEmbeddings(c *cli.Context) error {
	r, err := routes.TestEmbeddings.Call(c, c.Client)
	if err != nil {
		return err
	}
	model := cliutil.OneLine(r.Model)
	success := fmt.Sprintf("%s %s gave %d dimensions in %d ms.", r.Message, model, r.Dimension, r.LatencyMS)
	return printTest(c, r, r.OK, r.Message, success)
}

func vectorRebuildCommand() *cobra.Command {
	var request vectors.RebuildRequest
	var noWait bool
	const short = "Embed everything again; the broker goes on with it if you leave"
	cmd := cli.Command("rebuild", short, func(c *cli.Context) (vector.Overview, error) {
		overview, err := routes.RebuildVectors.Send(c, c.Client, request)
		if err != nil || noWait {
			return overview, err
		}
		return awaitVectors(c, request.Source)
	}, printVectorOverview)
	cmd.Flags().StringVar(&request.Source, "source", "", "only this source: recall or workflow")
	cmd.Flags().StringVar(&request.Prefix, "prefix", "", "only the items whose path or ID starts with this")
	cmd.Flags().BoolVar(&noWait, "no-wait", false, "return as soon as the rebuild is on record")
	return cmd
}

// awaitVectors returns when the source is ready, or all are if it is empty.
func awaitVectors(c *cli.Context, source string) (vector.Overview, error) {
	bar := cli.Progress{Label: "Embedding"}
	defer bar.Clear()
	unavailable := func(s vector.SourceStatus) bool { return s.State == vectors.Unavailable }
	for lastAvailable := time.Now(); ; {
		overview, err := routes.GetVectorStatus.Call(c, c.Client)
		if err != nil {
			return overview, err
		}
		overview.Sources = slices.DeleteFunc(overview.Sources, func(s vector.SourceStatus) bool {
			return source != "" && s.Source != source
		})
		if !slices.ContainsFunc(overview.Sources, unavailable) {
			lastAvailable = time.Now()
		}
		var items, total int
		ready := true
		for _, s := range overview.Sources {
			if s.Stalled || s.State == vectors.NotConfigured || time.Since(lastAvailable) > vectorOutageTimeout {
				return overview, fmt.Errorf("the rebuild of %s is held up, and goes on by itself once this is "+
					"put right: %s", s.Source, s.Reason)
			}
			items += s.Items
			total += s.Total
			ready = ready && s.State == vectors.Ready
		}
		if ready {
			return overview, nil
		}
		bar.Show(items, total)
		if !clock.Sleep(c, vectorPollInterval) {
			return overview, c.Err()
		}
	}
}
