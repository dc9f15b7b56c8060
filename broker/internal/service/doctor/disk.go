package doctor

import (
	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/diag"
)

// diskMargin is how far above the threshold a warning starts.
const diskMargin = 1 << 30

func checkDisk(dataDir string) diag.Finding {
	space, err := store.Room(dataDir)
	if err == nil {
		err = unix.Access(dataDir, unix.W_OK)
	}
	if err != nil {
		return diskCheck.Failed("Mount its disk for writing, and give the folder to the user that runs the broker.",
			"%s cannot be written: %v.", dataDir, err)
	}
	return checkFreeSpace(dataDir, space.Free, space.Threshold)
}

func checkFreeSpace(dataDir string, free, threshold int64) diag.Finding {
	const fix = `Free some space, or enlarge the disk. "nexusd plugin list" shows what plugins store, and --audit-max-size bounds the audit log.`
	has, needs := humanize.IBytes(uint64(free)), humanize.IBytes(uint64(threshold))
	switch {
	case free < threshold:
		return diskCheck.Failed(fix, "Only %s is free under %s, and new data needs %s.", has, dataDir, needs)
	case free < threshold+diskMargin:
		return diskCheck.Warned(fix, "%s is free under %s. New data needs %s.", has, dataDir, needs)
	}
	return diskCheck.Passed("%s is free under %s.", has, dataDir)
}
