package lifecycle

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/textutil"
)

// The codes by which nodes tell why a change was refused.
const (
	RevisionConflict  = "LIFECYCLE_REVISION_CONFLICT"
	PolicyConflict    = "LIFECYCLE_POLICY_VERSION_CONFLICT"
	OperationConflict = "LIFECYCLE_OPERATION_CONFLICT"
	TransitionFailed  = "LIFECYCLE_TRANSITION_FAILED"
)

var operationPattern = textutil.NewRegexp(`^op_[\w-]{8,128}$`)

// Change creates a record or replaces it.
type Change struct {
	OperationID      string   `json:"operation_id"`
	ExpectedRevision int64    `json:"expected_revision"`
	PolicyVersion    string   `json:"policy_version"`
	NextState        string   `json:"next_state"`
	EvidenceRefs     []string `json:"evidence_refs,omitempty"`
	Record           Record   `json:"record"`
}

// Changed is the record as it now stands.
type Changed struct {
	Record     Record `json:"record"`
	Idempotent bool   `json:"idempotent"`
}

func (c Change) check() error {
	switch {
	case !operationPattern.MatchString(c.OperationID):
		return sdk.Invalidf("operation_id must be op_ and 8 to 128 letters, digits, hyphens or underscores.")
	case c.ExpectedRevision < 0:
		return sdk.Invalidf("expected_revision may not be negative.")
	case len(c.EvidenceRefs) > maxRefs ||
		slices.ContainsFunc(c.EvidenceRefs, func(ref string) bool { return len(ref) > maxRef }):
		return sdk.Invalidf("evidence_refs may hold %d references of %d bytes each.", maxRefs, maxRef)
	}
	return c.Record.check()
}

// Transition makes a change at most once.
func Transition(ctx context.Context, c Change) (changed Changed, err error) {
	c.Record.Status = c.NextState
	c.Record.PolicyVersion = c.PolicyVersion
	// The store sets these, so they are no part of the operation's digest.
	c.Record.Revision = 0
	c.Record.Operations = nil
	c.Record.CreatedAt = ""
	c.Record.UpdatedAt = ""
	if err := c.check(); err != nil {
		return changed, err
	}
	encoded, _ := json.Marshal(c) // strings and integers always encode
	op := Operation{c.OperationID, fmt.Sprintf("%x", sha256.Sum256(encoded))}
	// After a lost race, the next round tells a repeat from a conflict.
	_, err = sdk.Update(ctx, func() ([]sdk.Op, error) {
		s, err := load(ctx, c.Record.ID)
		if err != nil {
			return nil, err
		}
		if changed, err = s.after(c, op); err != nil || changed.Idempotent {
			return nil, err
		}
		return s.replace(ctx, changed.Record)
	})
	return changed, err
}

func (s storedRecord) after(c Change, op Operation) (Changed, error) {
	if i := slices.IndexFunc(s.Operations, func(known Operation) bool { return known.ID == op.ID }); i >= 0 {
		// NexusDock's digests cannot be compared with ours, so there the id has to do.
		imported := s.ImportedRevision > 0 && int64(len(s.Operations)-i) > s.Revision-s.ImportedRevision
		if s.Operations[i] != op && !imported {
			return Changed{}, sdk.Errorf(OperationConflict,
				"The operation %s was already applied with other content.", op.ID)
		}
		return Changed{s.Record, true}, nil
	}
	next := c.Record
	switch {
	case c.ExpectedRevision != s.Revision:
		return Changed{}, sdk.Errorf(RevisionConflict,
			"The record is at revision %d, not %d. Read it again.", s.Revision, c.ExpectedRevision)
	case s.exists() && next.PolicyVersion != s.PolicyVersion:
		return Changed{}, sdk.Errorf(PolicyConflict,
			"The record follows policy %.40q, not %.40q.", s.PolicyVersion, next.PolicyVersion)
	case s.exists() && next.Identity != s.Identity:
		return Changed{}, sdk.Errorf(TransitionFailed,
			"type, statement, scope, project, device and canonical_key never change. Supersede the record instead.")
	}
	next.Revision = s.Revision + 1
	next.CreatedAt = s.CreatedAt
	next.UpdatedAt = time.Now().UTC().Format(time.RFC3339Nano)
	if !s.exists() {
		next.CreatedAt = next.UpdatedAt
	}
	next.Operations = append(slices.Clone(s.Operations[max(0, len(s.Operations)+1-maxOperations):]), op)
	return Changed{Record: next}, nil
}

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
