package recall

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/sdk"
)

const reviewAction = "review"

// review gives a card in.Status, and in.Evidence if there is any. It keeps its path, since front matter wins over the
// folder.
func (r *recall) review(ctx context.Context, in writeInput) error {
	path, err := library.DocumentPath(in.Path)
	if err != nil {
		return err
	}
	if !catalog.IsCard(path) || !slices.Contains(catalog.Choices["status"], in.Status) {
		return sdk.Invalidf("A review needs a card, and one of the statuses %s.",
			strings.Join(catalog.Choices["status"], ", "))
	}
	_, err = r.change(ctx, in, path, true, func(current library.Document) (string, error) {
		d := catalog.Parse(path, current.Text()).With("status", in.Status)
		if in.Status == "verified" {
			d = d.With("verified_at", timestamp(time.Now()))
		}
		if !isBlank(in.Evidence) {
			d = d.With("evidence", strings.TrimSpace(in.Evidence))
		}
		if catalog.Parse(path, d.Text()).Choice("status") != in.Status {
			return "", sdk.Invalidf(
				"The card's front matter has its status twice, or is too long to read. Edit it first.")
		}
		return d.Text(), current.Missing()
	})
	return err
}
