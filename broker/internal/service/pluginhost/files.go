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

	"github.com/nexusd/nexusd/broker/internal/platform/store/badger"
	"github.com/nexusd/nexusd/internal/atomicfile"
	"github.com/nexusd/nexusd/internal/fault"
)

const maxProgram = 1 << 30

// A program is kept under its SHA-256.
func (h *Host) programDir() string { return filepath.Join(h.opts.DataDir, "plugins") }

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
	if err := cmp.Or(err, file.Chmod(0o500)); err != nil {
		return "", err
	}
	if size > maxProgram {
		return "", fault.New(fault.RequestTooLarge, "A plugin may be %d GiB at most.", maxProgram>>30)
	}
	sum := hex.EncodeToString(digest.Sum(nil))
	return sum, cmp.Or(file.Commit(filepath.Join(h.programDir(), sum)), atomicfile.SyncDir(h.programDir()))
}

// verifiedFile returns the path of a program, if it is still what was installed.
func (h *Host) verifiedFile(sum string) (string, error) {
	path := filepath.Join(h.programDir(), sum)
	file, err := os.Open(path)
	if err != nil {
		return "", errors.New("its file is missing from the data directory; install it again")
	}
	defer file.Close()
	digest := sha256.New()
	if _, err := io.Copy(digest, file); err != nil || hex.EncodeToString(digest.Sum(nil)) != sum {
		return "", errors.New("its file no longer has the SHA-256 that it was installed with; install it again")
	}
	return path, nil
}

// sweepFiles removes the programs that no plugin has, or still runs.
func (h *Host) sweepFiles() {
	var used []string
	for _, v := range h.versions() {
		used = append(used, v.sha256)
	}
	for _, p := range h.sorted() {
		for _, old := range p.draining {
			used = append(used, filepath.Base(old.child.path))
		}
	}
	entries, _ := os.ReadDir(h.programDir()) // there may be none
	for _, entry := range entries {
		if !slices.Contains(used, entry.Name()) {
			_ = os.Remove(filepath.Join(h.programDir(), entry.Name())) // the next sweep tries again
		}
	}
}
