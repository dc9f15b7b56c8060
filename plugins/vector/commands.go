package vector

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/vectors"
	"github.com/nexusd/nexusd/sdk/wakeup"
)

const (
	rebuildPollInterval = 200 * time.Millisecond
	// rebuildOutageTimeout is how long the endpoint may be unavailable before "rebuild" stops waiting.
	rebuildOutageTimeout = 10 * time.Second
)

func addCommands(p *sdk.Plugin, s *service) {
	p.AddCommandGroup("vector", `Check and rebuild semantic search; set it up with "nexusd plugin config vector"`)
	sdk.AddCommand(p, sdk.Command{
		Name: "vector status", Summary: "Show how much of each source is embedded", ReadOnly: true,
	}, sdk.Show(current(s, (*engine).overview), printOverview))
	sdk.AddCommand(p, sdk.Command{
		Name: "vector test", Summary: "Make one tiny call to the embeddings endpoint",
	}, s.testCommand)
	sdk.AddCommand(p, sdk.Command{
		Name: "vector rebuild", Summary: "Embed everything again; the broker goes on with it if you leave",
	}, sdk.Show(s.rebuildCommand, printOverview))
}

func printOverview(t *sdk.Terminal, overview Overview) {
	rows := [][]string{{"SOURCE", "STATE", "EMBEDDED", "MODEL", "DIMENSION", "UPDATED"}}
	var notes []string
	for _, s := range overview.Sources {
		embedded := fmt.Sprintf("%d of %d", s.Items, s.Total)
		var dimension string
		if s.Dimension > 0 {
			dimension = strconv.Itoa(s.Dimension)
		}
		rows = append(rows, []string{s.Source, string(s.State), embedded, s.Model, dimension, s.UpdatedAt})
		if s.Reason != "" && !slices.Contains(notes, s.Reason) {
			notes = append(notes, s.Reason)
		}
		if s.Refused > 0 {
			notes = append(notes, fmt.Sprintf("The endpoint refused sections in %d of the items of %s, such as: %s",
				s.Refused, s.Source, strings.Join(s.RefusedIDs, ", ")))
		}
	}
	if r := overview.Reranker; r != nil && r.Outage != "" {
		notes = append(notes, "Searches are not reranked for now. "+r.Outage)
	} else if r != nil {
		notes = append(notes, "Recall's searches are reranked by "+cmp.Or(r.Model, r.Endpoint)+".")
	}
	if overview.Note != "" {
		notes = append(notes, overview.Note)
	}
	t.Table(rows)
	for _, note := range notes {
		t.Printf("\n%s\n", sdk.OneLine(note))
	}
}

func (s *service) testCommand(ctx context.Context, t *sdk.Terminal, in sdk.None) error {
	r, err := s.engine.Load().test(ctx, in)
	if err != nil {
		return err
	}
	if !r.OK {
		return cmp.Or(t.Print(r, func() {}), errors.New(r.Message))
	}
	return t.Print(r, func() {
		t.Printf("%s %s gave %d dimensions in %d ms.\n", r.Message, sdk.OneLine(r.Model), r.Dimension, r.LatencyMS)
	})
}

type rebuildArgs struct {
	Source string `flag:"source" help:"only this source: recall or workflow"`
	Prefix string `flag:"prefix" help:"only the items whose path or ID starts with this"`
	NoWait bool   `flag:"no-wait" help:"return as soon as the rebuild is on record"`
}

func (s *service) rebuildCommand(ctx context.Context, in rebuildArgs) (Overview, error) {
	overview, err := s.engine.Load().rebuildForOwner(ctx, vectors.RebuildRequest{Source: in.Source, Prefix: in.Prefix})
	if err != nil || in.NoWait {
		return overview, err
	}
	names := sources
	if in.Source != "" {
		names = []string{in.Source}
	}
	finished, err := s.awaitReady(ctx, names)
	finished.Note = overview.Note
	return finished, err
}

// awaitReady returns when these sources are ready.
func (s *service) awaitReady(ctx context.Context, names []string) (Overview, error) {
	unavailable := func(s SourceStatus) bool { return s.State == vectors.Unavailable }
	for lastAvailable := time.Now(); ctx.Err() == nil; wakeup.Sleep(ctx, rebuildPollInterval) {
		overview := s.engine.Load().overviewOf(ctx, names)
		if !slices.ContainsFunc(overview.Sources, unavailable) {
			lastAvailable = time.Now()
		}
		var items, total int
		ready := true
		for _, s := range overview.Sources {
			if s.Stalled || s.State == vectors.NotConfigured || time.Since(lastAvailable) > rebuildOutageTimeout {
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
		sdk.Progress(ctx, float64(items), float64(total), "Embedding")
	}
	return Overview{}, ctx.Err()
}
