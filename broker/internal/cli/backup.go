package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"time"

	"github.com/mattn/go-isatty"
	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/service/backup"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/sysdir"
)

type backupReport struct {
	File string `json:"file"`
	backup.Summary
}

func (r backupReport) contents() string {
	return fmt.Sprintf("%d records and %d files, as of %s", r.Records, r.Files,
		r.CreatedAt.Local().Format(time.DateTime))
}

func backupCommand(version string, client *api.Client) *cobra.Command {
	var source passphraseSource
	cmd := &cobra.Command{
		Use: "backup FILE", Short: "Write the broker's data, keys and plugins to a new, encrypted file",
		Args: cliutil.Args(1, 1),
		Long: "Write the broker's data, keys and plugins to a new, encrypted file, or with - to standard " +
			"output.\nThe broker may be running. " + passphraseHelp,
		Example: "  nexusd backup nexusd-$(date +%F).backup",
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			report, piped := backupReport{File: args[0]}, args[0] == "-"
			if !piped {
				err = backup.CheckNew(report.File)
			} else if isatty.IsTerminal(os.Stdout.Fd()) {
				err = errors.New("standard output is a terminal; redirect it, or name a file")
			}
			if err != nil {
				return err
			}
			passphrase, err := source.choose(cmd)
			if err != nil {
				return err
			}
			if archive := archiver(cmd.Context(), version, client); piped {
				report.Summary, err = backup.Encrypt(os.Stdout, passphrase, archive)
				cmd.SetOut(os.Stderr)
			} else {
				report.Summary, err = backup.Save(report.File, client.DataDir, passphrase, archive)
			}
			if err != nil {
				return fmt.Errorf("no backup was made: %w", cmp.Or(context.Cause(cmd.Context()), err))
			}
			return cliutil.Print(cmd, report, func(w io.Writer) {
				fmt.Fprintf(w,
					"Backed up %s.\nKeep the file and its passphrase away from this machine; nothing opens it "+
						"without that.\n", report.contents())
			})
		},
	}
	source.addFlag(cmd)
	return cmd
}

func archiver(ctx context.Context, version string, client *api.Client) backup.Archiver {
	return func(w io.Writer) error {
		w = stoppable{ctx, w}
		archive, err := client.Open(ctx, http.MethodPost, broker.BackupPath, nil)
		if errors.Is(err, api.ErrNoBroker) {
			return archiveStopped(client.DataDir, version, w)
		} else if err != nil {
			return err
		}
		defer archive.Close()
		if _, err = io.Copy(w, archive); errors.Is(err, io.ErrUnexpectedEOF) {
			return errors.New("the broker broke it off; its log has the cause")
		}
		return err
	}
}

// stoppable fails once the command has been interrupted.
type stoppable struct {
	ctx context.Context
	w   io.Writer
}

func (s stoppable) Write(data []byte) (int, error) {
	if err := s.ctx.Err(); err != nil {
		return 0, err
	}
	return s.w.Write(data)
}

func restoreCommand(dataDir *string) *cobra.Command {
	var source passphraseSource
	var dryRun bool
	cmd := &cobra.Command{
		Use: "restore FILE", Short: "Verify a backup, and unpack it into an empty data directory",
		Args: cliutil.Args(1, 1),
		Long: "Verify a backup, and unpack it into an empty data directory.\n" + passphraseHelp,
		RunE: func(cmd *cobra.Command, args []string) error {
			if info, err := os.Stat(args[0]); args[0] == "-" || err == nil && !info.Mode().IsRegular() {
				return fmt.Errorf("%s is not a regular file; a backup is read twice, to verify it and to unpack it",
					args[0])
			}
			content, err := os.Open(args[0])
			if err != nil {
				return err
			}
			defer content.Close()
			// The files are read first, since the service's user may not open them.
			if err := source.load(); err != nil {
				return err
			}
			if !dryRun {
				if err := prepareRestore(*dataDir); err != nil {
					return err
				}
			}
			passphrase, err := source.read(cmd)
			if err != nil {
				return err
			}
			file, err := backup.Verify(cmd.Context(), content, passphrase)
			if err != nil {
				return fmt.Errorf("%s cannot be restored, and nothing was written: %w", args[0], err)
			}
			report := backupReport{args[0], file.Summary}
			if dryRun {
				return cliutil.Print(cmd, report, func(w io.Writer) {
					fmt.Fprintf(w, "The backup is whole: %s.\n", report.contents())
				})
			}
			if err := broker.Restore(cmd.Context(), file, *dataDir); err != nil {
				return err
			}
			next := `Start "nexusd serve" on it with the flags that it had.`
			if service := sysdir.Of("nexusd"); service.Owns(*dataDir) {
				next = service.HowToConfigure()
			}
			return cliutil.Print(cmd, report, func(w io.Writer) {
				fmt.Fprintf(w, "Restored %s, into %s.\n%s What was revoked since then works again: revoke it anew.\n",
					report.contents(), *dataDir, next)
			})
		},
	}
	source.addFlag(cmd)
	cmd.Flags().BoolVar(&dryRun, "dry-run", false, "only verify the backup")
	return cmd
}

// prepareRestore turns root into the service's user if the directory is the service's, and refuses one that cannot take
// a backup.
func prepareRestore(dataDir string) error {
	service := sysdir.Of("nexusd")
	if err := service.DropPrivileges(dataDir); err != nil {
		return err
	}
	err := broker.CheckRestorable(dataDir)
	switch {
	case err == nil || !service.Owns(dataDir):
		return err
	case !service.Reachable():
		return fmt.Errorf("%s belongs to the nexusd service; repeat this command with sudo", dataDir)
	}
	// The package starts its service at once, so even a new server's directory is not empty.
	return fmt.Errorf(`%w. For the service, that is:
  sudo systemctl stop nexusd
  sudo mv -T %[2]s %[2]s.old
  sudo install -d -m 700 -o nexusd -g nexusd %[2]s`, err, service.Dir)
}
