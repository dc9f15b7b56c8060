package notes

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"

	"github.com/dustin/go-humanize"

	"github.com/nexusd/nexusd/sdk"
)

func addCommands(p *sdk.Plugin, all *vaults) {
	p.AddCommandGroup("notes", "Export your private notes, or show their key")
	sdk.AddCommand(p, sdk.Command{
		Name: "notes export", Summary: "Write all notes to a new file, as a tar archive encrypted with age",
		Example: "  nexusd notes export notes.tar.age --recipient age1...\n" +
			"  age --decrypt -i key.txt notes.tar.age | tar -x",
		Members: true,
	}, func(ctx context.Context, t *sdk.Terminal, in exportArgs) error {
		return all.of(ctx).exportCommand(ctx, t, in)
	})
	sdk.AddCommand(p, sdk.Command{
		Name: "notes identity", Summary: "Print the secret key that opens the notes and their exports",
		Example: "  (umask 077; nexusd notes identity > notes-key.txt)", Members: true,
	}, sdk.Show(own(all, (*vault).revealIdentity), func(t *sdk.Terminal, key Identity) {
		t.Printf("# public key: %s\n%s\n", key.Recipient, key.Identity)
	}))
}

type exportArgs struct {
	File       sdk.OutputFile `arg:"FILE"`
	Recipients []string       `flag:"recipient" value:"key" help:"encrypt to this age public key instead of the notes' own (repeatable)"`
}

func (v *vault) exportCommand(ctx context.Context, t *sdk.Terminal, in exportArgs) error {
	size, err := t.Create(in.File, func(w io.Writer) error {
		notes, recipients, err := v.prepareExport(ctx, in.Recipients)
		if err != nil {
			return err
		}
		if err := v.writeExport(ctx, w, notes, recipients); err != nil {
			return fmt.Errorf("the export was cut short: %w", err)
		}
		return nil
	})
	if errors.Is(err, fs.ErrExist) {
		return fmt.Errorf("%s exists, and an export never overwrites; name a new file", in.File)
	}
	if err != nil {
		return err
	}
	return t.Print(map[string]any{"file": in.File, "bytes": size}, func() {
		t.Printf("Wrote %s (%s). Open it with: age --decrypt -i KEY_FILE %[1]q | tar -x\n",
			in.File, humanize.IBytes(uint64(size)))
		if len(in.Recipients) == 0 {
			t.Println(`It needs the notes' present key: keep a copy of the identity_file, ` +
				`or of what "nexusd notes identity" prints.`)
		}
	})
}
