package badger

import (
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"slices"

	"github.com/dustin/go-humanize"

	"github.com/nexusd/nexusd/broker/internal/platform/datadir"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/disk"
	"github.com/nexusd/nexusd/internal/fault"
)

// Badger writes through memory maps, so a full disk gives it no error: it kills the process.
// These margins keep it from getting there.
const (
	// flushSpace takes a memtable's log, and the table that it becomes.
	flushSpace = 2 * memTableSize
	// largestCompaction caps the space for tables that are written before those that they replace are removed.
	largestCompaction = 112 << 20
	// reserve lies between the refusal of new data and that of every write.
	reserve = 64 << 20

	// smallChange is what a record may grow by, and smallWrite what may be written, at no cost worth refusing.
	smallChange = 1 << 10
	smallWrite  = 64 << 10
)

// Space is the state of the disk under a data directory, in bytes.
type Space struct {
	Free int64 `json:"free"`
	// Threshold is the free space below which new data is refused.
	Threshold int64 `json:"threshold"`
	// Least is what the database needs for itself. Below it nothing is written, and the store does not open.
	Least int64 `json:"least"`

	tables int64
}

// NearlyFull reports whether new data is refused.
func (s Space) NearlyFull() bool { return s.Free < s.Threshold }

// MeasureSpace measures the disk under dataDir, on which a broker may be running.
func MeasureSpace(dataDir string) (Space, error) {
	free, err := freeSpace(dataDir)
	space := Space{Free: free}
	space.tables, _ = diskUse(dataDir, ".sst", ".mem")
	space.Least = flushSpace + min(space.tables, largestCompaction)
	space.Threshold = space.Least + reserve
	return space, err
}

// diskUse measures the database's files of these kinds, without the holes of sparse ones.
func diskUse(dataDir string, kinds ...string) (total, largest int64) {
	entries, _ := os.ReadDir(filepath.Join(dataDir, datadir.DatabaseFolder)) // there may be no database yet
	for _, entry := range entries {
		info, err := entry.Info() // it fails if a compaction has just removed the file
		if err == nil && slices.Contains(kinds, filepath.Ext(entry.Name())) {
			size := disk.Allocated(info)
			total += size
			largest = max(largest, size)
		}
	}
	return total, largest
}

func freeSpace(dir string) (int64, error) {
	free, err := disk.FreeSpace(dir)
	switch {
	case errors.Is(err, errors.ErrUnsupported): // the file system states no size
		return math.MaxInt64, nil
	case err != nil:
		return 0, fmt.Errorf("cannot measure the free space of %s: %w", dir, err)
	}
	return int64(min(free, math.MaxInt64)), nil
}

// checkSpace refuses to write size bytes if the disk cannot spare them.
func checkSpace(dataDir string, size int64, priority store.Priority) error {
	if free, err := freeSpace(dataDir); err != nil || free-size >= flushSpace+largestCompaction+reserve {
		return err
	}
	space, err := MeasureSpace(dataDir)
	needed := space.Threshold - int64(priority)*reserve/int64(store.Vital) + size
	if err != nil || space.Free >= needed {
		return err
	}
	return fault.New(fault.DiskFull,
		"The broker's disk is nearly full: %s is free, and this needs %s. It was not written. "+
			"Free some space there, and try again.",
		humanize.IBytes(uint64(space.Free)), humanize.IBytes(uint64(needed)))
}

// LimitToFreeSpace wraps a file on dataDir's disk, so that a write fails instead of passing the Threshold.
func LimitToFreeSpace(file io.Writer, dataDir string) io.Writer {
	return LimitToPriority(file, dataDir, store.Ordinary)
}

// LimitToPriority is LimitToFreeSpace for a file that may use the part of the reserve which its priority gives it.
func LimitToPriority(file io.Writer, dataDir string, priority store.Priority) io.Writer {
	return limitedWriter{file, dataDir, priority}
}

type limitedWriter struct {
	file     io.Writer
	dataDir  string
	priority store.Priority
}

func (w limitedWriter) Write(data []byte) (int, error) {
	if err := checkSpace(w.dataDir, int64(len(data)), w.priority); err != nil {
		return 0, err
	}
	return w.file.Write(data)
}
