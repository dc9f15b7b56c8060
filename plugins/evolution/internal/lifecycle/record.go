// Package lifecycle stores Evolution records. Nodes decide every change of state;
// the store only keeps their changes from overwriting one another.
package lifecycle

import (
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/nexusd/nexusd/sdk"
)

const (
	// MaxStatement counts characters.
	MaxStatement  = 2000
	maxTags       = 64
	maxEvidence   = 1024
	maxOperations = 256
	maxRefs       = 128
	maxRef        = 512
)

// Statuses are in the order in which a query prefers them.
var Statuses = []string{"verified", "active", "provisional", "quarantine", "retired"}

var idPattern = regexp.MustCompile(`^evo_[0-9a-f]{16,64}$`)

// Record is one lesson, as nodes read and write it.
type Record struct {
	ID string `json:"evolution_id"`
	Identity
	Title           string      `json:"title"`
	Status          string      `json:"status"`
	PolicyVersion   string      `json:"policy_version"`
	Revision        int64       `json:"revision"`
	SupportCount    int         `json:"support_count"`
	ContradictCount int         `json:"contradict_count"`
	Source          string      `json:"source,omitempty"`
	Tags            []string    `json:"tags,omitempty"`
	Evidence        []Evidence  `json:"evidence,omitempty"`
	SupersededBy    string      `json:"superseded_by,omitempty"`
	Operations      []Operation `json:"applied_operations,omitempty"`
	// The times are text because a node leaves them empty on a new record.
	CreatedAt string `json:"created_at"`
	UpdatedAt string `json:"updated_at"`
}

// Identity is the part of a record that never changes.
type Identity struct {
	Type         string `json:"type"`
	Statement    string `json:"statement"`
	Scope        string `json:"scope"`
	Project      string `json:"project"`
	Device       string `json:"device,omitempty"`
	CanonicalKey string `json:"canonical_key,omitempty"`
}

// Evidence supports or contradicts a record.
type Evidence struct {
	Ref            string `json:"ref"`
	Relation       string `json:"relation"`
	TaskID         string `json:"task_id,omitempty"`
	ReviewRevision string `json:"review_revision,omitempty"`
	Rationale      string `json:"rationale,omitempty"`
	RecordedAt     string `json:"recorded_at"`
}

// Operation is a change that has been made, kept so that a repeat is recognised.
type Operation struct {
	ID     string `json:"id"`
	Digest string `json:"digest"`
}

func checkID(id string) error {
	if !idPattern.MatchString(id) {
		return sdk.Invalidf("evolution_id must be evo_ and 16 to 64 hex digits in lower case, not %.80q.", id)
	}
	return nil
}

func checkStatus(status string) error {
	if !slices.Contains(Statuses, status) {
		return sdk.Invalidf("%.40q is not a status. Use one of: %s.", status, strings.Join(Statuses, ", "))
	}
	return nil
}

func (r Record) check() error {
	if err := checkID(r.ID); err != nil {
		return err
	}
	for _, field := range [][2]string{
		{"type", r.Type}, {"statement", r.Statement}, {"scope", r.Scope}, {"project", r.Project},
		{"policy_version", r.PolicyVersion},
	} {
		if strings.TrimSpace(field[1]) == "" {
			return sdk.Invalidf("%s is required.", field[0])
		}
	}
	switch {
	case utf8.RuneCountInString(r.Statement) > MaxStatement:
		return sdk.Invalidf("statement may have %d characters.", MaxStatement)
	case len(r.Tags) > maxTags:
		return sdk.Invalidf("A record may have %d tags.", maxTags)
	case len(r.Evidence) > maxEvidence:
		return sdk.Invalidf("A record may have %d pieces of evidence.", maxEvidence)
	case r.SupportCount < 0 || r.ContradictCount < 0:
		return sdk.Invalidf("support_count and contradict_count may not be negative.")
	}
	for i, e := range r.Evidence {
		if strings.TrimSpace(e.Ref) == "" || e.Relation != "support" && e.Relation != "contradict" {
			return sdk.Invalidf("evidence[%d] needs a ref, and the relation support or contradict.", i)
		}
	}
	return checkStatus(r.Status)
}
