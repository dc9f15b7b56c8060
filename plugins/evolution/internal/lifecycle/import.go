package lifecycle

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"time"

	"github.com/nexusd/nexusd/sdk"
)

// maxImportedRevision keeps later revisions exact in JSON readers that use floats.
const maxImportedRevision = 1 << 52

// ImportRequest brings in a record as NexusDock stored it.
type ImportRequest struct {
	Record json.RawMessage `json:"record"`
	DryRun bool            `json:"dry_run"`
	// Overwrite takes it even if the record was changed or removed here.
	Overwrite bool `json:"overwrite,omitempty"`
}

// Imported says what an import did, or would do.
type Imported struct {
	// Outcome is imported, updated, unchanged, or kept if the record here is not an earlier import's.
	Outcome string `json:"outcome"`
	Cause   string `json:"cause,omitempty"`
}

func (r Record) checkHistory() error {
	if r.Revision < 1 || r.Revision > maxImportedRevision {
		return sdk.Invalidf("revision must be from 1 to %d.", int64(maxImportedRevision))
	}
	for _, field := range [][2]string{{"created_at", r.CreatedAt}, {"updated_at", r.UpdatedAt}} {
		if _, err := time.Parse(time.RFC3339, field[1]); err != nil {
			return sdk.Invalidf("%s must be an RFC 3339 time, not %.40q.", field[0], field[1])
		}
	}
	return nil
}

// read returns the checked record, and a sentence about fields that were dropped, if any were.
func (request ImportRequest) read() (r Record, dropped string, err error) {
	if err := json.Unmarshal(request.Record, &r); err != nil {
		return r, "", sdk.Invalidf("It is not a record: %s.", strings.TrimPrefix(err.Error(), "json: "))
	}
	strict := json.NewDecoder(bytes.NewReader(request.Record))
	strict.DisallowUnknownFields()
	if err := strict.Decode(new(Record)); err != nil {
		field := strings.TrimPrefix(err.Error(), "json: ")
		dropped = fmt.Sprintf("The %.200s was dropped, and so was any other.", field)
	}
	return r, dropped, cmp.Or(r.check(), r.checkHistory())
}

// Import stores a record with its history. It replaces only an older revision that was imported and
// has not changed since.
func Import(ctx context.Context, request ImportRequest) (answer Imported, err error) {
	r, dropped, errRead := request.read()
	offered, errEncode := encode(r)
	if err := cmp.Or(errRead, errEncode); err != nil {
		return answer, err
	}
	_, err = sdk.Update(ctx, func() ([]sdk.Op, error) {
		s, err := load(ctx, r.ID)
		if err != nil {
			return nil, err
		}
		answer = Imported{"imported", dropped}
		if s.exists() {
			stored, err := encode(s.Record)
			if bytes.Equal(stored, offered) {
				answer = Imported{Outcome: "unchanged"}
				return nil, nil
			}
			if !request.Overwrite && (s.Revision != s.ImportedRevision || r.Revision <= s.Revision) {
				answer = Imported{"kept", fmt.Sprintf("A different record has its id here, at revision %d against "+
					"its %d. --overwrite replaces it.", s.Revision, r.Revision)}
				return nil, err
			}
			answer.Outcome = "updated"
		} else if !request.Overwrite {
			if _, err := sdk.Get(ctx, removedPrefix+r.ID); sdk.Code(err) != sdk.NotFound {
				answer = Imported{"kept", "It was removed here. --overwrite brings it back."}
				return nil, err
			}
		}
		if request.DryRun {
			return nil, nil
		}
		s.ImportedRevision = r.Revision
		return s.replace(ctx, r)
	})
	return answer, err
}
