package lifecycle

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"time"

	"github.com/nexusd/nexusd/sdk"
)

// The codes by which nodes tell why a change was refused.
const (
	RevisionConflict  = "LIFECYCLE_REVISION_CONFLICT"
	PolicyConflict    = "LIFECYCLE_POLICY_VERSION_CONFLICT"
	OperationConflict = "LIFECYCLE_OPERATION_CONFLICT"
	TransitionFailed  = "LIFECYCLE_TRANSITION_FAILED"
)

var operationPattern = regexp.MustCompile(`^op_[\w-]{8,128}$`)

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
