package doctor

import (
	"context"
	"crypto/tls"
	"errors"
	"io/fs"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"time"

	"github.com/gofrs/flock"

	"github.com/nexusd/nexusd/broker/internal/platform/datadir"
	"github.com/nexusd/nexusd/broker/internal/platform/keyring"
	"github.com/nexusd/nexusd/broker/internal/platform/store/postgres"
	"github.com/nexusd/nexusd/internal/diag"
)

// Stopped is a broker that does not answer, with the settings that it would start with.
type Stopped struct {
	DataDir string
	// Invalid is why the broker would refuse its settings, or nil.
	Invalid error
	Listen  []Address
	// PublicURL is nil if the listener would decide it.
	PublicURL       *url.URL
	TLSCert, TLSKey string
	// DatabaseURL and SealingKeyFile are set for a member of a cluster.
	DatabaseURL, SealingKeyFile string
	// Resolver defaults to the system's.
	Resolver diag.Resolver
}

// Address is a TCP address, and the flag that sets it.
type Address struct{ At, Flag string }

func (a Address) check() diag.Finding {
	listener, err := net.Listen("tcp", a.At) //nolint:noctx // binding does not block
	if err == nil {
		err = listener.Close()
	}
	switch {
	case errors.Is(err, os.ErrPermission):
		return listenCheck.Warned(
			`Unless its service grants that, run: sudo setcap cap_net_bind_service=+ep "$(command -v nexusd)"`,
			"This user may not listen on %s.", a.At)
	case err != nil:
		return listenCheck.Failed(
			`"ss -ltnp" or "lsof -i" shows which program has a port. Stop it, or choose another `+a.Flag+".",
			"The broker could not listen on %s: %s.", a.At, diag.Cause(err))
	}
	return listenCheck.Passed("%s is free. Give this command the flags of serve to check others.", a.At)
}

// Examine looks for what would keep the broker from starting. It leaves the database closed, and creates nothing.
func (s Stopped) Examine(ctx context.Context) diag.Report {
	const start = `Start it with "nexusd serve" or its service. If it ends at once, the last line of its log says why.`
	fail := func(fix, format string, args ...any) findings {
		return findings{brokerCheck.Failed(fix, format, args...)}
	}
	lock := flock.New(filepath.Join(s.DataDir, datadir.LockFile), flock.SetFlag(os.O_RDWR))
	free, err := lock.TryLock()
	_ = lock.Close() // a broker that starts now must not find it taken
	disk := s.checkStores(ctx)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		found := fail(start+" If it runs elsewhere, name its --data-dir.", "No broker has ever run on %s.", s.DataDir)
		return diag.NewReport(found, s.checkNetwork(ctx), disk)
	case err != nil:
		return diag.NewReport(fail("Run this command as the user that runs the broker, with its --data-dir.",
			"%s cannot be examined: %s.", s.DataDir, diag.Cause(err)))
	case !free:
		return diag.NewReport(fail("If it is starting or stopping, look again shortly. Otherwise restart it.",
			"A broker holds %s, but does not answer on its socket.", s.DataDir), disk)
	}
	found := fail(start, "No broker is running on %s.", s.DataDir)
	if keyFile := s.keyFile(); keyFile != "" {
		if _, err := os.ReadFile(keyFile); err != nil {
			found = append(found,
				brokerCheck.Failed("Restore that file from a backup, readable by the broker's user alone.",
					"The database does not open without %s: %s.", filepath.Base(keyFile), diag.Cause(err)))
		}
	}
	lastWrite := newestModTime(filepath.Join(s.DataDir, datadir.DatabaseFolder))
	return diag.NewReport(found, s.checkNetwork(ctx), disk, checkClock(lastWrite, nil))
}

// keyFile is "" if it is not known.
func (s Stopped) keyFile() string {
	if s.DatabaseURL != "" || datadir.IsMember(s.DataDir) {
		return s.SealingKeyFile
	}
	return filepath.Join(s.DataDir, keyring.File)
}

func (s Stopped) checkStores(ctx context.Context) findings {
	dir := existingAncestor(s.DataDir)
	switch {
	case s.DatabaseURL != "":
		examine := func(ctx context.Context) (postgres.Health, error) { return postgres.Examine(ctx, s.DatabaseURL) }
		return findings{checkDatabase(ctx, examine), checkCacheDisk(dir)}
	case datadir.IsMember(s.DataDir):
		unknown := databaseCheck.Skipped("The data directory has none. Give --database-url to check a cluster's.")
		return findings{unknown, checkCacheDisk(dir)}
	}
	return findings{checkDisk(dir)}
}

func (s Stopped) checkNetwork(ctx context.Context) (found findings) {
	if s.Invalid != nil {
		const fix = "Correct that flag, or its NEXUS_ variable."
		return findings{settingsCheck.Failed(fix, "The broker would refuse to start: %v.", s.Invalid)}
	}
	for _, address := range s.Listen {
		found = append(found, address.check())
	}
	if s.TLSCert != "" {
		found = append(found, s.checkFiles())
	}
	if s.PublicURL != nil {
		found = append(found, (&diag.Route{URL: s.PublicURL, Resolver: s.Resolver}).Resolve(ctx))
	}
	return found
}

func (s Stopped) checkFiles() diag.Finding {
	pair, err := tls.LoadX509KeyPair(s.TLSCert, s.TLSKey)
	if err != nil {
		return certificateCheck.Failed("Name a matching pair in PEM, which the broker's user may read.",
			"--tls-cert and --tls-key cannot be used: %v.", err)
	}
	return certificateCheck.Lifetime(pair.Leaf, renewalFixes[diag.FromFiles])
}

// existingAncestor returns path, or the nearest folder above it that exists.
func existingAncestor(path string) string {
	for {
		if _, err := os.Stat(path); err == nil || path == filepath.Dir(path) {
			return path
		}
		path = filepath.Dir(path)
	}
}

func newestModTime(dir string) (newest time.Time) {
	entries, _ := os.ReadDir(dir) // without files there is no time to compare with
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && info.ModTime().After(newest) {
			newest = info.ModTime()
		}
	}
	return newest
}
