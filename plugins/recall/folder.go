package recall

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"strings"

	"github.com/nexusd/nexusd/sdk"
)

// Folder moves documents between a folder on this machine and a broker. It is the commands' end of the owner's routes.
type Folder struct {
	Dir string
	// Do makes one request with a JSON body and answer.
	Do func(ctx context.Context, method, path string, body, answer any) error
	// Progress is told how many files are done.
	Progress func(done, total int)
}

// realDir is the one spelling of the folder's path.
func (f Folder) realDir() (string, error) {
	absolute, err := filepath.Abs(f.Dir)
	if err != nil {
		return "", err
	}
	return filepath.EvalSymlinks(absolute)
}

// Report is what an import or an export did.
type Report struct {
	Created   int       `json:"created"`
	Updated   int       `json:"updated"`
	Unchanged int       `json:"unchanged"`
	LeftOut   []LeftOut `json:"left_out"`
	// Kept are the files that gave way to what is here.
	Kept []LeftOut `json:"kept,omitempty"`
	// Moved are those that a migration gave another path.
	Moved []LeftOut `json:"moved,omitempty"`
	// Into is where an import put the folder's files, or "" if they kept their paths.
	Into string `json:"into,omitempty"`
}

// LeftOut is a file that was not moved.
type LeftOut struct {
	File  string `json:"file"`
	Cause string `json:"cause"`
}

func (r *Report) count(file string, result Imported) {
	switch result.Outcome {
	case "created":
		r.Created++
	case "updated":
		r.Updated++
	case unchanged:
		r.Unchanged++
	case kept:
		r.Kept = append(r.Kept, LeftOut{file, result.Cause})
	default:
		r.LeftOut = append(r.LeftOut, LeftOut{file, result.Cause})
	}
}

func failed(err error) Imported {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return Imported{leftOut, fmt.Sprintf("It failed to %s: %v.", strings.TrimSuffix(pathErr.Op, "at"), pathErr.Err)}
	}
	return Imported{leftOut, sdk.Message(err)}
}
