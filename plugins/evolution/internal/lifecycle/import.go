package lifecycle

import (
	"bytes"
	"context"
	"time"

	"github.com/nexusd/nexusd/sdk"
)

// maxImportedRevision leaves room to count on, in any JSON reader.
const maxImportedRevision = 1 << 52

// ImportRequest brings in a record as NexusDock stored it.
type ImportRequest struct {
	Record Record `json:"record"`
	DryRun bool   `json:"dry_run"`
}

// Imported says what an import did, or would do.
type Imported struct {
	// Outcome is imported, unchanged, or kept if another record has the id.
	Outcome string `json:"outcome"`
}

func (r Record) checkHistory() error {
	if r.Revision < 1 || r.Revision > maxImportedRevision {
		return invalid("revision must be from 1 to %d.", int64(maxImportedRevision))
	}
	for _, field := range [][2]string{{"created_at", r.CreatedAt}, {"updated_at", r.UpdatedAt}} {
		if _, err := time.Parse(time.RFC3339, field[1]); err != nil {
			return invalid("%s must be an RFC 3339 time, not %.40q.", field[0], field[1])
		}
	}
	return nil
}

// Import stores a record with its history, and never replaces one.
func Import(ctx context.Context, request ImportRequest) (Imported, error) {
	r := request.Record
	if err := r.check(); err != nil {
		return Imported{}, err
	}
	if err := r.checkHistory(); err != nil {
		return Imported{}, err
	}
	offered, err := encode(r)
	if err != nil {
		return Imported{}, err
	}
	for {
		s, err := load(ctx, r.ID)
		if err != nil {
			return Imported{}, err
		}
		if s.exists() {
			stored, err := encode(s.Record)
			if bytes.Equal(stored, offered) {
				return Imported{"unchanged"}, nil
			}
			return Imported{"kept"}, err
		}
		if !request.DryRun {
			s.ImportedRevision = r.Revision
			err = s.save(ctx, r)
		}
		if sdk.Code(err) != sdk.Conflict {
			return Imported{"imported"}, err
		}
	}
}
