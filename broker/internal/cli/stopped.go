package cli

import (
	"cmp"
	"errors"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/sysdir"
)

const serviceArchiveName = "archive-service"

// archiveStopped streams a stopped broker's archive. The service's database must be opened as the
// service's user, who cannot write where root wants the backup, so root leaves that half to a second process.
func archiveStopped(dataDir, version string, w io.Writer) error {
	if os.Geteuid() != 0 || !sysdir.Of("nexusd").Owns(dataDir) {
		return broker.ArchiveStopped(dataDir, version, w)
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	var complaint strings.Builder
	child := exec.Command(self, serviceArchiveName, "--data-dir",
		dataDir) //nolint:gosec,noctx // this program; it ends when its pipe closes
	// It needs none of root's variables, among which may be the passphrase.
	child.Env, child.Stderr = []string{}, &complaint
	archive, err := child.StdoutPipe()
	if err != nil {
		return err
	}
	if err := child.Start(); err != nil {
		return err
	}
	_, copyErr := io.Copy(w, archive)
	_ = archive.Close() // Wait has the outcome
	if err = child.Wait(); err != nil && complaint.Len() > 0 {
		err = errors.New(strings.TrimSpace(strings.TrimPrefix(complaint.String(), "nexusd: ")))
	}
	return cmp.Or(copyErr, err)
}

// serviceArchiveCommand is that second process.
func serviceArchiveCommand(version string, dataDir *string) *cobra.Command {
	return &cobra.Command{
		Use: serviceArchiveName, Hidden: true, Args: cliutil.Args(0, 0),
		RunE: func(*cobra.Command, []string) error {
			signal.Ignore(syscall.SIGPIPE) // so that the database is closed if the reader gives up
			if err := sysdir.Of("nexusd").DropPrivileges(*dataDir); err != nil {
				return err
			}
			return broker.ArchiveStopped(*dataDir, version, os.Stdout)
		},
	}
}
