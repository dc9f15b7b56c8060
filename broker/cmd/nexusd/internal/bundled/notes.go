package bundled

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
)

func notesCommand(client *api.Client) *cobra.Command {
	return cliutil.Group("notes",
		"Export the private notes, or show their key", notesExportCommand(client), notesIdentityCommand(client))
}

func notesIdentityCommand(client *api.Client) *cobra.Command {
	return &cobra.Command{
		Use: "identity", Short: "Print the secret key that opens the notes and their exports", Args: cliutil.Args(0, 0),
		Example: "  (umask 077; nexusd notes identity > notes-key.txt)",
		RunE: func(cmd *cobra.Command, _ []string) error {
			var key struct {
				Identity  string `json:"identity"`
				Recipient string `json:"recipient"`
			}
			if err := client.Do(cmd.Context(), http.MethodPost, "/v1/notes/identity", nil, &key); err != nil {
				return err
			}
			return cliutil.Print(cmd, key, func(w io.Writer) {
				fmt.Fprintf(w, "# public key: %s\n%s\n", key.Recipient, key.Identity)
			})
		},
	}
}

func notesExportCommand(client *api.Client) *cobra.Command {
	var recipients []string
	cmd := &cobra.Command{
		Use: "export FILE", Short: "Write all notes to a new file, as a tar archive encrypted with age",
		Args: cliutil.Args(1, 1),
		Example: "  nexusd notes export notes.tar.age --recipient age1...\n  age --decrypt -i key.txt " +
			"notes.tar.age | tar -x",
		RunE: func(cmd *cobra.Command, args []string) error {
			size, err := exportNotes(cmd.Context(), client, args[0], recipients)
			if err != nil {
				return err
			}
			return cliutil.Print(cmd, map[string]any{"file": args[0], "bytes": size}, func(w io.Writer) {
				fmt.Fprintf(w, "Wrote %s (%s). Open it with: age --decrypt -i KEY_FILE %[1]q | tar -x\n", args[0],
					humanize.IBytes(uint64(size)))
				if len(recipients) == 0 {
					fmt.Fprintln(w,
						`It needs the notes' present key: keep a copy of the identity_file, or of what "nexusd notes identity" prints.`)
				}
			})
		},
	}
	cmd.Flags().StringSliceVar(&recipients, "recipient", nil,
		"encrypt to this age public `key` instead of the notes' own (repeatable)")
	return cmd
}

// exportNotes leaves a whole file or none.
func exportNotes(ctx context.Context, client *api.Client, path string, recipients []string) (size int64, err error) {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if errors.Is(err, fs.ErrExist) {
		return 0, fmt.Errorf("%s exists, and an export never overwrites; name a new file", path)
	}
	if err != nil {
		return 0, err
	}
	export, err := client.Open(ctx, http.MethodPost, "/v1/notes/export", map[string][]string{"recipients": recipients})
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
