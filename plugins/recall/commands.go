package recall

import (
	"context"
	"errors"
	"fmt"

	"github.com/nexusd/nexusd/sdk"
)

func addCommands(p *sdk.Plugin, r *recall) {
	p.AddCommandGroup("recall", "Move Markdown folders into and out of Recall")
	sdk.AddCommand(p, sdk.Command{
		Name: "recall import", Summary: "Bring in a folder's .md, .markdown and .txt files; it can be repeated",
		Example: "  nexusd recall import ~/vault --into recall/vault",
	}, r.importCommand)
	sdk.AddCommand(p, sdk.Command{
		Name: "recall export", Summary: "Write every document into a folder, as plain files",
	}, r.exportCommand)
	sdk.AddCommand(p, sdk.Command{
		Name: "recall purge", Summary: "Erase for good the earlier revisions and deleted documents at or under a path",
	}, sdk.Show(r.purgeCommand, func(t *sdk.Terminal, purged Purged) {
		t.Printf("Erased %d revisions.\n", purged.Revisions)
	}))
}

type importArgs struct {
	Dir       sdk.InputDir `arg:"DIR"`
	Into      string       `flag:"into" value:"folder" help:"the folder under recall/ that takes the files (default: recall/docs, but an export keeps its paths)"`
	Overwrite bool         `flag:"overwrite" help:"let the files win over what was changed, moved or deleted in Recall"`
}

func (r *recall) importCommand(ctx context.Context, t *sdk.Terminal, in importArgs) error {
	dir, err := t.OpenDir(in.Dir)
	if err != nil {
		return err
	}
	progress := func(done, total int) { sdk.Progress(ctx, float64(done), float64(total), "Importing") }
	folder := Folder{Files: dir, Path: dir.Path, Send: r.importFiles, Progress: progress}
	report, err := folder.Import(ctx, in.Into, in.Overwrite)
	if err != nil {
		return stoppedAfter(report, err)
	}
	where := "Recall, under their own paths"
	if report.Into != "" {
		where = report.Into + "/"
	}
	return t.Print(report, func() { printReport(t, "Imported into "+where, report) })
}

type exportArgs struct {
	Dir       sdk.OutputDir `arg:"DIR"`
	Overwrite bool          `flag:"overwrite" help:"replace files that are there and differ"`
}

func (r *recall) exportCommand(ctx context.Context, t *sdk.Terminal, in exportArgs) error {
	dir, err := t.CreateDir(in.Dir)
	if err != nil {
		return err
	}
	report, err := r.export(ctx, dir, in.Overwrite)
	if err != nil {
		return stoppedAfter(report, err)
	}
	err = t.Print(report, func() { printReport(t, "Exported to "+string(in.Dir), report) })
	if err == nil && len(report.LeftOut) > 0 {
		return sdk.Exit(1)
	}
	return err
}

func stoppedAfter(report Report, err error) error {
	if done := report.Created + report.Updated + report.Unchanged; done > 0 {
		return fmt.Errorf("stopped after %d files, and can be run again: %w", done, err)
	}
	return err
}

func printReport(t *sdk.Terminal, what string, report Report) {
	for _, left := range report.LeftOut {
		t.Printf("Left out %s: %s\n", sdk.OneLine(left.File), sdk.OneLine(left.Cause))
	}
	for _, kept := range report.Kept {
		t.Printf("Conflict %s: %s\n", sdk.OneLine(kept.File), sdk.OneLine(kept.Cause))
	}
	t.Printf("%s: %d new, %d updated, %d unchanged, %d left out.\n", what, report.Created, report.Updated,
		report.Unchanged, len(report.LeftOut))
	if len(report.Kept) > 0 {
		t.Printf("%d in conflict, and kept as they are in Recall. --overwrite takes the files instead.\n",
			len(report.Kept))
	}
}

type purgeArgs struct {
	Path      string `arg:"PATH"`
	Confirmed bool   `flag:"yes" help:"confirm"`
}

func (r *recall) purgeCommand(ctx context.Context, in purgeArgs) (Purged, error) {
	if !in.Confirmed {
		return Purged{}, errors.New("what a purge erases cannot be restored; add --yes to go on")
	}
	return r.purge(ctx, PurgeRequest{in.Path})
}
