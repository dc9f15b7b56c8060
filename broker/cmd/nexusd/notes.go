package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"os"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/agentlink/cmdkit"
	"github.com/nexusd/nexusd/agentlink/fault"
	"github.com/nexusd/nexusd/agentlink/mcp"
	"github.com/nexusd/nexusd/broker/internal/api"
	"github.com/nexusd/nexusd/broker/internal/edge"
)

func notesCommand(client *api.Client) *cobra.Command {
	return group("notes", "Export the private notes, or show their key", notesExportCommand(client), notesIdentityCommand(client))
}

func notesIdentityCommand(client *api.Client) *cobra.Command {
	return &cobra.Command{
		Use: "identity", Short: "Print the secret key that opens the notes and their exports", Args: cmdkit.Args(0, 0),
		Example: "  (umask 077; nexusd notes identity > notes-key.txt)",
		RunE: func(cmd *cobra.Command, _ []string) error {
			var key struct {
				Identity  string `json:"identity"`
				Recipient string `json:"recipient"`
			}
			if err := client.Do(cmd.Context(), http.MethodPost, "/v1/notes/identity", nil, &key); err != nil {
				return err
			}
			return cmdkit.Print(cmd, key, func(w io.Writer) { fmt.Fprintf(w, "# public key: %s\n%s\n", key.Recipient, key.Identity) })
		},
	}
}

func notesExportCommand(client *api.Client) *cobra.Command {
	var recipients []string
	cmd := &cobra.Command{
		Use: "export FILE", Short: "Write all notes to a new file, as a tar archive encrypted with age", Args: cmdkit.Args(1, 1),
		Example: "  nexusd notes export notes.tar.age --recipient age1...\n  age --decrypt -i key.txt notes.tar.age | tar -x",
		RunE: func(cmd *cobra.Command, args []string) error {
			size, err := exportNotes(cmd.Context(), client, args[0], recipients)
			if err != nil {
				return err
			}
			return cmdkit.Print(cmd, map[string]any{"file": args[0], "bytes": size}, func(w io.Writer) {
				fmt.Fprintf(w, "Wrote %s (%s). Open it with: age --decrypt -i KEY_FILE %[1]q | tar -x\n", args[0], humanize.IBytes(uint64(size)))
				if len(recipients) == 0 {
					fmt.Fprintln(w, `It needs the notes' present key: keep a copy of the identity_file, or of what "nexusd notes identity" prints.`)
				}
			})
		},
	}
	cmd.Flags().StringSliceVar(&recipients, "recipient", nil, "encrypt to this age public `key` instead of the notes' own (repeatable)")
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
	size, err = downloadNotes(ctx, client, file, recipients)
	if err = errors.Join(err, file.Sync(), file.Close()); err != nil {
		return 0, errors.Join(err, os.Remove(path))
	}
	return size, nil
}

// downloadNotes streams, which api.Client does not.
func downloadNotes(ctx context.Context, client *api.Client, to io.Writer, recipients []string) (int64, error) {
	body := bytes.NewReader(mcp.Encode(map[string][]string{"recipients": recipients}))
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://localhost/v1/notes/export", body)
	if err != nil {
		return 0, err
	}
	transport := &http.Transport{DisableKeepAlives: true, DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		conn, err := edge.DialLocal(ctx, client.DataDir)
		if err != nil {
			return nil, fmt.Errorf("no broker of this user answers on %s: %w", client.DataDir, err)
		}
		return conn, nil
	}}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return 0, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return 0, fault.FromResponse(response)
	}
	size, err := io.Copy(to, response.Body)
	if err != nil {
		return 0, fmt.Errorf("the export was cut short, and the broker's log may say why: %w", err)
	}
	return size, nil
}
