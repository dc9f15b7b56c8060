package upload

import (
	"context"
	"errors"
	"io/fs"
	"os"

	"github.com/nexusd/nexusd/agentlink/internal/share"
	"github.com/nexusd/nexusd/internal/fault"
)

var (
	errInterrupted = fault.New(fault.Unavailable,
		"The node has restarted, or has waited too long for the upload. HEAD gives the offset at which to resume.")
	errTakenOver = fault.New(fault.Conflict, "A later request has taken this upload over.")
	errPartLost  = fault.New(fault.Conflict,
		"The bytes that had arrived on the node were changed or lost there. Send the file again from its start.")
	errDiskFull = fault.New(fault.DiskFull,
		"The node's disk has no room for the file, so nothing was changed. Free some space there, and send it again.")
)

func errWrongSize(size, expected int64) error {
	return fault.New(fault.InvalidArgument,
		"The file has %d bytes, but this link takes one of %d. Nothing was changed.", size, expected)
}

// explain gives an error of the share or of the disk a code.
func explain(err error) error {
	_, coded := errors.AsType[*fault.Error](err)
	switch {
	case coded || errors.Is(err, context.Canceled):
		return err
	case share.IsDiskFull(err):
		return errDiskFull
	case errors.Is(err, fs.ErrExist):
		return fault.New(fault.Conflict, "The node %v.", err)
	}
	if pathErr, ok := err.(*os.PathError); ok { //nolint:errorlint // a share's own sentence may wrap one
		return fault.New(fault.Failed, "The node cannot store the file: %v.", pathErr.Err)
	}
	return fault.New(fault.Failed, "The node %v.", err)
}
