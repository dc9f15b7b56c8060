package bundled

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/cmd/nexusd/internal/routes"
	"github.com/nexusd/nexusd/broker/internal/cli"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/plugins/notes"
)

func notesCommand() *cobra.Command {
	identity := cli.Command("identity", "Print the secret key that opens the notes and their exports",
		cli.Call(routes.RevealNotesIdentity), func(c *cli.Context, key notes.Identity) {
			c.Printf("# public key: %s\n%s\n", key.Recipient, key.Identity)
		})
	identity.Example = "  (umask 077; nexusd notes identity > notes-key.txt)"
	return cliutil.Group("notes", "Export the private notes, or show their key", notesExportCommand(), identity)
}

func notesExportCommand() *cobra.Command {
	var request notes.ExportRequest
	const short = "Write all notes to a new file, as a tar archive encrypted with age"
	cmd := cli.Action("export FILE", short, func(c *cli.Context) error {
		path := c.Args[0]
		size, err := exportNotes(c, path, request)
		if err != nil {
			return err
		}
		return c.Print(map[string]any{"file": path, "bytes": size}, func() {
			c.Printf("Wrote %s (%s). Open it with: age --decrypt -i KEY_FILE %[1]q | tar -x\n",
				path, humanize.IBytes(uint64(size)))
			if len(request.Recipients) == 0 {
				c.Println(`It needs the notes' present key: keep a copy of the identity_file, ` +
					`or of what "nexusd notes identity" prints.`)
			}
		})
	})
	cmd.Example = "  nexusd notes export notes.tar.age --recipient age1...\n" +
		"  age --decrypt -i key.txt notes.tar.age | tar -x"
	cmd.Flags().StringSliceVar(&request.Recipients, "recipient", nil,
		"encrypt to this age public `key` instead of the notes' own (repeatable)")
	return cmd
}

// exportNotes leaves a whole file or none.
func exportNotes(c *cli.Context, path string, request notes.ExportRequest) (size int64, err error) {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if errors.Is(err, fs.ErrExist) {
		return 0, fmt.Errorf("%s exists, and an export never overwrites; name a new file", path)
	}
	if err != nil {
		return 0, err
	}
	export, err := routes.ExportNotes.Open(c, c.Client, request)
	if err == nil {
		defer export.Close()
		if size, err = io.Copy(file, export); err != nil {
			err = fmt.Errorf("the export was cut short, and the broker's log may say why: %w", err)
		}
	}
	if err = errors.Join(err, file.Sync(), file.Close()); err != nil {
		return 0, errors.Join(err, os.Remove(path))
	}
	return size, nil
}
