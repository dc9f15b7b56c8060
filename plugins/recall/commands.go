package recall

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"strings"

	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/plugins/recall/internal/source"
	"github.com/nexusd/nexusd/sdk"
)

func addCommands(p *sdk.Plugin, r *recall) {
	p.AddCommandGroup("recall", "Move Markdown folders into and out of Recall")
	sdk.AddCommand(p, sdk.Command{
		Name: "recall import", Summary: "Bring in a folder or a zip of Markdown and attachments; it can be repeated",
		Example: "  nexusd recall import ~/vault --into recall/vault\n  nexusd recall import --zip vault.zip",
		Members: true,
	}, r.importCommand)
	sdk.AddCommand(p, sdk.Command{
		Name: "recall export", Summary: "Write documents and attachments into a folder or a zip, as plain files",
		Example: "  nexusd recall export ~/vault --from recall/vault\n  nexusd recall export --zip recall.zip",
		Members: true, OnlyReads: true,
	}, r.exportCommand)
	sdk.AddCommand(p, sdk.Command{
		Name: "recall purge", Summary: "Erase for good the earlier revisions and deleted documents at or under a path",
	}, sdk.Show(r.purgeCommand, func(t *sdk.Terminal, purged Purged) {
		t.Printf("Erased %d revisions.\n", purged.Revisions)
	}))
}

type importArgs struct {
	Dir       sdk.InputDir  `arg:"[DIR]"`
	Zip       sdk.InputFile `flag:"zip" value:"FILE" help:"a zip to import in place of DIR"`
	Language  string        `flag:"zip-names" value:"language" help:"that of the Windows that made the zip, if some names cannot be read"`
	Into      string        `flag:"into" value:"folder" help:"the folder under recall/ that takes the files (default: recall/docs for DIR, recall/NAME for a zip; an export keeps its paths)"`
	Overwrite bool          `flag:"overwrite" help:"let the files win over what was changed, moved or deleted in Recall"`
}

var errDirOrZip = errors.New("give either a folder, or --zip with a file")

func progressOf(ctx context.Context, label string) func(done, total int) {
	return func(done, total int) { sdk.Progress(ctx, float64(done), float64(total), label) }
}

func (r *recall) importCommand(ctx context.Context, t *sdk.Terminal, args importArgs) error {
	if (args.Dir == "") == (args.Zip == "") {
		return errDirOrZip
	}
	in, release, err := args.open(ctx, t, &r.spools)
	defer release()
	if err != nil {
		return err
	}
	in.into, in.options.Overwrite, in.progress = args.Into, args.Overwrite, progressOf(ctx, "Importing")
	report, err := r.importAll(ctx, in)
	if err != nil {
		return stoppedAfter(report, err)
	}
	where := "Recall, under their own paths"
	if report.Into != "" {
		where = report.Into + "/"
	}
	return t.Print(report, func() { printReport(t, "Imported into "+where, report) })
}

func (args importArgs) open(
	ctx context.Context, t *sdk.Terminal, all *spools,
) (in importing, release func(), err error) {
	release = func() {}
	if args.Zip == "" {
		dir, err := t.OpenDir(args.Dir)
		if err != nil && strings.EqualFold(path.Ext(string(args.Dir)), ".zip") {
			err = fmt.Errorf("%w; a zip is imported with --zip", err)
		}
		if err != nil {
			return in, release, err
		}
		items, err := source.Folder(dir, isEntered)
		in = importing{items: items, identity: dir.Path, fallback: library.Docs, readAhead: dir.ReadAhead}
		return in, release, err
	}
	content, err := t.Open(args.Zip)
	if err := cmp.Or(source.CheckLanguage(args.Language), err); err != nil {
		return in, release, err
	}
	// A zip is read from its end, so it must be here whole.
	spool, err := all.open(ctx)
	if err != nil {
		return in, release, err
	}
	if err = spool.fill(content); err == nil {
		in, err = fromZip(path.Base(string(args.Zip)), spool, spool.size, args.Language)
	}
	return in, spool.drop, err
}

type exportArgs struct {
	Dir       sdk.OutputDir  `arg:"[DIR]"`
	Zip       sdk.OutputFile `flag:"zip" value:"FILE" help:"a new zip to write in place of DIR"`
	From      string         `flag:"from" value:"folder" help:"export only this folder under recall/, with the paths within it"`
	Overwrite bool           `flag:"overwrite" help:"replace files that are in DIR and differ"`
}

func (r *recall) exportCommand(ctx context.Context, t *sdk.Terminal, args exportArgs) error {
	if (args.Dir == "") == (args.Zip == "") {
		return errDirOrZip
	}
	out, err := r.planExport(ctx, args.From)
	if err != nil {
		return err
	}
	out.progress = progressOf(ctx, "Exporting")
	var report Report
	var dir *sdk.Dir
	if args.Zip != "" {
		_, err = t.Create(args.Zip, func(w io.Writer) (err error) {
			report, err = r.exportToZip(ctx, out, path.Base(string(args.Zip)), w)
			return err
		})
	} else if dir, err = t.CreateDir(args.Dir); err == nil {
		report, err = r.exportToFolder(ctx, out, dir, args.Overwrite)
	}
	if err != nil {
		return stoppedAfter(report, err)
	}
	err = t.Print(report, func() { printReport(t, "Exported to "+string(args.Dir)+string(args.Zip), report) })
	if err == nil && len(report.LeftOut) > 0 {
		return sdk.Exit(1)
	}
	return err
}

func stoppedAfter(report Report, err error) error {
	if done := report.done(); done > 0 {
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
