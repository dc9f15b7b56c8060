package pluginhost

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"google.golang.org/protobuf/proto"

	"github.com/nexusd/nexusd/broker/internal/platform/store/badger"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost/folder"
	"github.com/nexusd/nexusd/internal/atomicfile"
	"github.com/nexusd/nexusd/internal/disk"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/internal/sysdir"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
)

// Bundled is a plugin that comes with the broker. It runs like any other, but cannot be replaced or removed.
type Bundled struct {
	// Manifest is known beforehand, so its tools are listed from the first request on.
	Manifest *pb.Manifest
	// Path and Args are those of an exec.Cmd.
	Path string
	Args []string
}

// ToolNames lists its tools on /mcp.
func (b Bundled) ToolNames() (names []string) {
	for _, tool := range mcpTools(b.Manifest) {
		names = append(names, tool.GetName())
	}
	return names
}

// program is an installed file, or else a bundled plugin.
type program struct {
	sha256  string
	bundled *Bundled
}

func (h *Host) programOf(name, sha256 string) program {
	if at := slices.IndexFunc(h.opts.Bundled, func(b Bundled) bool { return b.Manifest.GetName() == name }); at >= 0 {
		return program{bundled: &h.opts.Bundled[at]}
	}
	return program{sha256: sha256}
}

// leftOut is a bundled plugin that has given way to an installed one.
type leftOut struct {
	*pb.Manifest
	installed string
}

func (h *Host) leaveOutDisplaced(records map[string]record) {
	h.opts.Bundled = slices.DeleteFunc(slices.Clone(h.opts.Bundled), func(b Bundled) bool {
		installed := displacedBy(b, records)
		if installed != "" {
			h.leftOut = append(h.leftOut, leftOut{b.Manifest, installed})
			h.opts.Log.Warn().Str("plugin", b.Manifest.GetName()).Str("installed", installed).
				Msg("a bundled plugin is left out, because an installed one has its name, a route or a tool; " +
					`to get it, run "nexusd plugin remove --purge" on the installed one, and restart the broker`)
		}
		return installed != ""
	})
}

// addBundled replaces the records of another program's bundled plugins with this one's.
func (h *Host) addBundled(records map[string]record) error {
	for name, r := range records {
		if r.SHA256 == "" && h.programOf(name, "").bundled == nil {
			delete(records, name)
		}
	}
	for _, b := range h.opts.Bundled {
		name := b.Manifest.GetName()
		stored, known := records[name]
		manifest, err := proto.Marshal(b.Manifest)
		if err != nil {
			return err
		}
		records[name] = record{Enabled: stored.Enabled || !known, Manifest: manifest, Deployment: stored.Deployment}
	}
	return nil
}

// displacedBy names an installed plugin that has something which b needs, from before b was bundled.
func displacedBy(b Bundled, records map[string]record) string {
	needed := sync.OnceValue(func() []string { return claimsIn(b.Manifest) })
	isNeeded := func(claim string) bool { return slices.Contains(needed(), claim) }
	for name, r := range records {
		manifest := &pb.Manifest{}
		if r.SHA256 != "" && proto.Unmarshal(r.Manifest, manifest) == nil &&
			(name == b.Manifest.GetName() || slices.ContainsFunc(claimsIn(manifest), isNeeded)) {
			return name
		}
	}
	return ""
}

func claimsIn(manifest *pb.Manifest) []string {
	d, err := hostcore.Declare(manifest)
	if err != nil { // loading it reports that
		return nil
	}
	return claimsOf(d)
}

func (p *plugin) checkNotBundled(done string) error {
	if p.version.Load().bundled == nil {
		return nil
	}
	return fault.New(fault.Conflict,
		`The plugin %s is part of nexusd, and cannot be %s. "nexusd plugin disable %[1]s" stops it.`, p.name, done)
}

// Ready reports whether each bundled plugin that is enabled has got ready, at least once. It is enough that another
// broker has led, or losing that one would take them all out of the balancer. A member also waits for its guard
// processes, since a rolling restart may stop the leader next.
func (h *Host) Ready() bool {
	return !slices.ContainsFunc(h.sorted(), func(p *plugin) bool {
		v := p.version.Load()
		return p.guarding.awaited.Load() || v.bundled != nil && v.enabled && !p.started.Load() && !h.served.Load()
	})
}

const (
	maxProgram     = 1 << 30
	programDirName = "plugins"
	programMode    = 0o500
)

// A program, or the archive of a folder, is kept under its SHA-256.
func (h *Host) programDir() string { return filepath.Join(h.opts.DataDir, programDirName) }

// storeFile copies a program into the data directory, and returns its SHA-256.
func (h *Host) storeFile(program io.Reader) (string, error) {
	if err := os.MkdirAll(h.programDir(), 0o700); err != nil {
		return "", err
	}
	file, err := atomicfile.Create(h.programDir(), atomicfile.TempPattern)
	if err != nil {
		return "", err
	}
	defer file.Discard()
	digest := sha256.New()
	size, err := io.Copy(io.MultiWriter(badger.LimitToFreeSpace(file, h.opts.DataDir), digest),
		io.LimitReader(program, maxProgram+1))
	if err := cmp.Or(err, file.Chmod(programMode)); err != nil {
		return "", err
	}
	if size > maxProgram {
		return "", fault.New(fault.RequestTooLarge, "A plugin may be %d GiB at most.", maxProgram>>30)
	}
	sum := hex.EncodeToString(digest.Sum(nil))
	return sum, cmp.Or(file.Commit(filepath.Join(h.programDir(), sum)), atomicfile.SyncDir(h.programDir()))
}

// commandOf returns what runs a program, if its file is still what was installed.
func (h *Host) commandOf(prog program) (path string, args []string, err error) {
	if prog.bundled != nil {
		return prog.bundled.Path, prog.bundled.Args, nil
	}
	path = filepath.Join(h.programDir(), prog.sha256)
	file, err := openChecked(path, prog.sha256)
	if err != nil && h.opts.Cluster != nil {
		if err = h.fetchFile(prog.sha256); err == nil {
			file, err = openChecked(path, prog.sha256)
		}
	}
	if err != nil {
		return "", nil, err
	}
	defer file.Close()
	if folder.IsPacked(file) {
		path, err = h.launcherOf(prog.sha256, io.NewSectionReader(file, 0, maxProgram))
	}
	return path, nil, err
}

func openChecked(path, sum string) (*os.File, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, errors.New("its file is missing from the data directory; install it again")
	}
	digest := sha256.New()
	if _, err := io.Copy(digest, file); err != nil || hex.EncodeToString(digest.Sum(nil)) != sum {
		_ = file.Close() // it was only read
		return nil, errors.New("its file no longer has the SHA-256 that it was installed with; install it again")
	}
	return file, nil
}

// sweepFiles removes the programs that no plugin has, or still runs.
func (h *Host) sweepFiles() {
	if !h.caching.TryLock() { // the next sweep will do
		return
	}
	defer h.caching.Unlock()
	var used []string
	for _, v := range h.versions() {
		used = append(used, v.sha256)
	}
	for _, p := range h.sorted() {
		p.mu.Lock()
		used = append(used, p.guarding.sha256)
		p.mu.Unlock()
		for _, old := range p.draining {
			used = append(used, old.program.sha256)
		}
	}
	for _, dir := range []string{h.programDir(), h.unpackedDir()} {
		entries, _ := os.ReadDir(dir) // there may be none
		for _, entry := range entries {
			if sum, _, _ := strings.Cut(entry.Name(), "."); sum == "" || !slices.Contains(used, sum) {
				_ = os.RemoveAll(filepath.Join(dir, entry.Name())) // the next sweep tries again
			}
		}
	}
}

const (
	// A socket's path has about 100 bytes, of which go-plugin's folder and file take 38.
	maxSocketDir   = 60
	fallbackPrefix = "/tmp/nexusd-plugins-"
	// gRPC reads a socket's path as a URL, and the handshake line is split at each |.
	notInAddress = "%#?|"
)

func (h *Host) defaultSocketDir() string { return filepath.Join(h.opts.DataDir, "run", "plugins") }

// socketDir returns the directory for the private folders of plugin processes. It is in the data directory. If that
// path cannot be an address it is in /tmp, and a link at its default path remembers it for the start after a crash.
func (h *Host) socketDir() (string, error) {
	defaultPath := h.defaultSocketDir()
	if len(defaultPath) <= maxSocketDir && !strings.ContainsAny(defaultPath, notInAddress) {
		return defaultPath, os.MkdirAll(defaultPath, 0o700)
	}
	h.socketsMu.Lock()
	defer h.socketsMu.Unlock()
	// Cleaners of /tmp remove old folders, and then anyone could make one of that name.
	info, err := os.Lstat(h.fallbackSockets)
	if err == nil && info.IsDir() && disk.IsOwn(info) {
		return h.fallbackSockets, nil
	}
	if h.fallbackSockets, err = os.MkdirTemp(filepath.Split(fallbackPrefix)); err != nil {
		return "", sysdir.ErrSocketPathTooLong(h.opts.DataDir)
	}
	_ = os.Remove(defaultPath) // there may be none
	return h.fallbackSockets, os.Symlink(h.fallbackSockets, defaultPath)
}

// removeSockets leaves what it cannot take away, which is only untidy.
func (h *Host) removeSockets() {
	dir, err := os.Readlink(h.defaultSocketDir())
	if err == nil && strings.HasPrefix(filepath.Clean(dir), fallbackPrefix) {
		_ = os.RemoveAll(dir)
	}
	_ = os.RemoveAll(h.defaultSocketDir())
}
