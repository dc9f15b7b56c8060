package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"strings"
	"syscall"

	"github.com/mattn/go-isatty"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/service/backup"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/sysdir"
)

const archiveServiceName = "archive-service"

var streamBackup = api.Route[api.None, io.Reader]{Pattern: "POST " + broker.BackupPath}

type backupReport struct {
	File string `json:"file"`
	backup.Summary
}

func (r backupReport) contents() string {
	return fmt.Sprintf("%d records and %d files, as of %s", r.Records, r.Files, LocalTime(r.CreatedAt))
}

func backupCommand() *cobra.Command {
	var source passphraseSource
	var database broker.Cluster
	const short = "Write the broker's data, keys and plugins to a new, encrypted file"
	cmd := Command("backup FILE", short, func(c *Context) (report backupReport, err error) {
		report.File = c.Args[0]
		piped := report.File == "-"
		if !piped {
			err = backup.CheckNew(report.File)
		} else if isatty.IsTerminal(os.Stdout.Fd()) {
			err = errors.New("standard output is a terminal; redirect it, or name a file")
		}
		if err != nil {
			return report, err
		}
		passphrase, err := source.choose(c.Cmd)
		if err != nil {
			return report, err
		}
		archive := func(w io.Writer) error { return writeArchive(c, database, contextWriter{c, w}) }
		if piped {
			report.Summary, err = backup.Encrypt(os.Stdout, passphrase, archive)
			c.Cmd.SetOut(os.Stderr)
		} else {
			report.Summary, err = backup.Save(report.File, c.Client.DataDir, passphrase, archive)
		}
		if err != nil {
			err = fmt.Errorf("no backup was made: %w", cmp.Or(context.Cause(c), err))
		}
		return report, err
	}, func(c *Context, report backupReport) {
		c.Printf("Backed up %s.\n", report.contents())
		c.Println("Keep the file and its passphrase away from this machine; nothing opens it without that.")
	})
	cmd.Long = short + ", or with - to standard output.\nThe broker may be running. " + passphraseHelp
	cmd.Example = "  nexusd backup nexusd-$(date +%F).backup"
	source.addFlag(cmd)
	databaseFlags(cmd.Flags(), &database, "to back up, whether or not its brokers are running")
	return cmd
}

// contextWriter fails once the command has been interrupted.
type contextWriter struct {
	ctx context.Context
	w   io.Writer
}

func (cw contextWriter) Write(data []byte) (int, error) {
	if err := cw.ctx.Err(); err != nil {
		return 0, err
	}
	return cw.w.Write(data)
}

// databaseFlags are for a command that can work on a cluster's database without a broker.
func databaseFlags(flags *pflag.FlagSet, c *broker.Cluster, purpose string) {
	flags.StringVar(&c.DatabaseURL, "database-url", "",
		"`URL` of a cluster's PostgreSQL database "+purpose+"; give it as NEXUS_DATABASE_URL, which ps does not show")
	flags.StringVar(&c.SealingKeyFile, "sealing-key-file", "", "`file` with that database's sealing key")
}

// unlessDatabase returns api.ErrNoBroker if the flags name a database, which need not be that of the running broker.
// One of the two flags is not enough, since it may be a variable that was meant for serve.
func unlessDatabase[T any](c *Context, database broker.Cluster, ask func() (T, error)) (none T, _ error) {
	if database.DatabaseURL != "" && database.SealingKeyFile != "" && c.Client.Remote == nil {
		return none, api.ErrNoBroker
	}
	return ask()
}

func writeArchive(c *Context, database broker.Cluster, w io.Writer) error {
	archive, err := unlessDatabase(c, database, func() (io.ReadCloser, error) {
		return streamBackup.Open(c, c.Client, api.None{})
	})
	if errors.Is(err, api.ErrNoBroker) {
		return archiveStopped(broker.Place{DataDir: c.Client.DataDir, Cluster: database}, c.Cmd.Root().Version, w)
	} else if err != nil {
		return err
	}
	defer archive.Close()
	if _, err = io.Copy(w, archive); errors.Is(err, io.ErrUnexpectedEOF) {
		return errors.New("the broker broke it off; its log has the cause")
	}
	return err
}

// archiveStopped streams a stopped broker's archive. The service's database must be opened as the
// service's user, who cannot write where root wants the backup, so root leaves that half to a second process.
func archiveStopped(place broker.Place, version string, w io.Writer) error {
	if place.IsShared() || os.Geteuid() != 0 || !sysdir.Of("nexusd").Owns(place.DataDir) {
		return broker.ArchiveStopped(place, version, w)
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	var stderr strings.Builder
	//nolint:gosec,noctx // this program; it ends when its pipe closes
	child := exec.Command(self, archiveServiceName, "--data-dir", place.DataDir)
	child.Env = []string{} // root's variables may hold the passphrase
	child.Stderr = &stderr
	archive, err := child.StdoutPipe()
	if err != nil {
		return err
	}
	if err := child.Start(); err != nil {
		return err
	}
	_, copyErr := io.Copy(w, archive)
	_ = archive.Close() // Wait has the outcome
	if err = child.Wait(); err != nil && stderr.Len() > 0 {
		err = errors.New(strings.TrimSpace(strings.TrimPrefix(stderr.String(), "nexusd: ")))
	}
	return cmp.Or(copyErr, err)
}

// archiveServiceCommand is the second process of archiveStopped.
func archiveServiceCommand() *cobra.Command {
	cmd := Action(archiveServiceName, "", func(c *Context) error {
		signal.Ignore(syscall.SIGPIPE) // so that the database is closed if the reader gives up
		if err := sysdir.Of("nexusd").DropPrivileges(c.Client.DataDir); err != nil {
			return err
		}
		return broker.ArchiveStopped(broker.Place{DataDir: c.Client.DataDir}, c.Cmd.Root().Version, os.Stdout)
	})
	cmd.Hidden = true
	return cmd
}

func restoreCommand() *cobra.Command {
	var source passphraseSource
	var dryRun bool
	var database broker.Cluster
	const short = "Verify a backup, and unpack it into an empty data directory or database"
	cmd := ignoresLogin(Action("restore FILE", short, func(c *Context) error {
		if !dryRun {
			if err := checkOnHost(c.Cmd); err != nil {
				return err
			}
		}
		return restore(c, &source, broker.Place{DataDir: c.Client.DataDir, Cluster: database}, dryRun)
	}))
	cmd.Long = short + ".\n" + passphraseHelp
	source.addFlag(cmd)
	databaseFlags(cmd.Flags(), &database, "to fill")
	cmd.Flags().Lookup("sealing-key-file").Usage = "`file` to which the backup's sealing key is written"
	cmd.Flags().BoolVar(&dryRun, "dry-run", false, "only verify the backup")
	return cmd
}

func restore(c *Context, source *passphraseSource, place broker.Place, dryRun bool) error {
	path := c.Args[0]
	if info, err := os.Stat(path); path == "-" || err == nil && !info.Mode().IsRegular() {
		return fmt.Errorf("%s is not a regular file; a backup is read twice, to verify it and to unpack it", path)
	}
	// Both files are opened first, since the service's user may not have access to them.
	content, err := os.Open(path)
	if err != nil {
		return err
	}
	defer content.Close()
	if err := source.load(); err != nil {
		return err
	}
	if !dryRun {
		if err := prepareRestore(c, place); err != nil {
			return err
		}
	}
	passphrase, err := source.read(c.Cmd)
	if err != nil {
		return err
	}
	file, err := backup.Verify(c, content, passphrase)
	if err != nil {
		return fmt.Errorf("%s cannot be restored, and nothing was written: %w", path, err)
	}
	report := backupReport{path, file.Summary}
	if dryRun {
		return c.Print(report, func() { c.Printf("The backup is whole: %s.\n", report.contents()) })
	}
	if err := broker.Restore(c, file, place); err != nil {
		return err
	}
	into, next := place.DataDir, `Start "nexusd serve" on it with the flags that it had.`
	if place.IsShared() {
		into, next = "the database", fmt.Sprintf(`Copy %s to each broker, and start "nexusd serve" there with `+
			"--database-url, --sealing-key-file, --peer-url and the public URL that it had.",
			place.Cluster.SealingKeyFile)
	} else if service := sysdir.Of("nexusd"); service.Owns(place.DataDir) {
		next = service.HowToConfigure()
	}
	return c.Print(report, func() {
		c.Printf("Restored %s, into %s.\n", report.contents(), into)
		c.Println(next, "What was revoked since then works again: revoke it anew.")
	})
}

// prepareRestore turns root into the service's user if the directory is the service's, and refuses one that cannot take
// a backup.
func prepareRestore(ctx context.Context, place broker.Place) error {
	if place.IsShared() {
		return broker.CheckRestorable(ctx, place)
	}
	service, dataDir := sysdir.Of("nexusd"), place.DataDir
	if err := service.DropPrivileges(dataDir); err != nil {
		return err
	}
	err := broker.CheckRestorable(ctx, place)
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
