// Package lifecycle stores Evolution records. Nodes decide every change of state;
// the store only keeps their changes from overwriting one another.
package lifecycle

import (
	"context"
	"encoding/json"
	"iter"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/textutil"
)

const (
	// MaxStatement counts characters.
	MaxStatement  = 2000
	maxTags       = 64
	maxEvidence   = 1024
	maxOperations = 256
	maxRefs       = 128
	maxRef        = 512

	recordPrefix = "record/"
	indexPrefix  = "index/"
	// removedPrefix marks the ids that an admin has removed, which an import must not bring back.
	removedPrefix = "removed/"
	maxRecord     = 512 << 10
	nodeQuota     = 16 << 20
	// minCharge for a new record bounds how many a node can make.
	minCharge = 4 << 10
)

// Statuses are in the order in which a query prefers them.
var Statuses = []string{"verified", "active", "provisional", "quarantine", "retired"}

var idPattern = textutil.NewRegexp(`^evo_[0-9a-f]{16,64}$`)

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

// entry is what a scan needs of a record, which is mostly evidence and operations.
type entry struct {
	Head Record `json:"head"`
	// Charged is how many bytes each node has added to the record.
	Charged map[string]int `json:"charged,omitempty"`
	// ImportedRevision is the revision at which it came from NexusDock, if it did.
	ImportedRevision int64 `json:"imported_revision,omitempty"`
}

// storedRecord is what is stored under one id, which may be nothing.
type storedRecord struct {
	Record
	entry
	size    int
	version uint64
}

func (s storedRecord) exists() bool { return s.version != 0 }

func decode(stored sdk.Entry, into any) error {
	if err := json.Unmarshal(stored.Value, into); err != nil {
		return sdk.Errorf(sdk.Failed,
			`The stored value %s is damaged. An admin can remove it with "nexusd evolution remove".`, stored.Key)
	}
	return nil
}

func load(ctx context.Context, id string) (s storedRecord, err error) {
	if err := checkID(id); err != nil {
		return s, err
	}
	// The record comes first, so that its version notices a write between the two reads.
	for stored, err := range sdk.GetMany(ctx, recordPrefix+id, indexPrefix+id) {
		switch {
		case err != nil || stored.Version == 0:
		case stored.Key == indexPrefix+id:
			err = decode(stored, &s.entry)
		default:
			s.size = len(stored.Value)
			s.version = stored.Version
			err = decode(stored, &s.Record)
		}
		if err != nil {
			return s, err
		}
	}
	return s, nil
}

func encode(r Record) ([]byte, error) {
	value, err := json.Marshal(r)
	if len(value) > maxRecord {
		return nil, sdk.Errorf(sdk.TooLarge,
			"A record may take %d KiB, and this one takes %d bytes.", maxRecord>>10, len(value))
	}
	return value, err
}

// replace returns the operations that store r, on condition that what s was loaded from has not changed.
func (s storedRecord) replace(ctx context.Context, r Record) ([]sdk.Op, error) {
	value, err := encode(r)
	if err != nil {
		return nil, err
	}
	if err := s.charge(ctx, len(value)); err != nil {
		return nil, err
	}
	s.Head = r
	s.Head.Evidence, s.Head.Operations = nil, nil
	return []sdk.Op{sdk.Put(recordPrefix+r.ID, value).IfVersion(s.version), sdk.PutJSON(indexPrefix+r.ID, s.entry)}, nil
}

// entries leaves out what is damaged, so that one record cannot hide the rest.
func entries(ctx context.Context) iter.Seq2[entry, error] {
	return func(yield func(entry, error) bool) {
		for stored, err := range sdk.Scan(ctx, sdk.Range{Prefix: indexPrefix}) {
			var e entry
			if err == nil && decode(stored, &e) != nil {
				sdk.Log(ctx).Warn("skipped a damaged value", "key", stored.Key)
			} else if !yield(e, err) {
				return
			}
		}
	}
}

func notFound(id string) error { return sdk.Errorf(sdk.NotFound, "There is no record %s.", id) }

// Get returns a record.
func Get(ctx context.Context, id string) (Record, error) {
	s, err := load(ctx, id)
	if err == nil && !s.exists() {
		err = notFound(id)
	}
	return s.Record, err
}

// Remove deletes a record, damaged or not, which frees what nodes were charged for it.
func Remove(ctx context.Context, id string) error {
	if err := checkID(id); err != nil {
		return err
	}
	if _, err := sdk.Get(ctx, recordPrefix+id); sdk.Code(err) == sdk.NotFound {
		return notFound(id)
	}
	_, err := sdk.Apply(ctx, sdk.Delete(recordPrefix+id), sdk.Delete(indexPrefix+id), sdk.Put(removedPrefix+id, nil))
	if err != nil {
		return err
	}
	return sdk.Audit(ctx, "record.remove", id)
}

// charge books a record's growth to the node that causes it, whoever made the
// record. It relies on a node's requests being served one at a time.
func (s *storedRecord) charge(ctx context.Context, size int) error {
	caller := sdk.CallerOf(ctx)
	growth := max(size, minCharge)
	if s.exists() {
		growth -= max(s.size, minCharge)
	}
	if caller.Kind != sdk.NodeCaller || growth <= 0 {
		return nil
	}
	used := growth
	for e, err := range entries(ctx) {
		if err != nil {
			return err
		}
		used += e.Charged[caller.ID]
	}
	if used > nodeQuota {
		return sdk.Errorf(sdk.QuotaExceeded,
			`This node has used its %d MiB for Evolution records. `+
				`An admin can free some with "nexusd evolution remove".`, nodeQuota>>20)
	}
	if s.Charged == nil {
		s.Charged = map[string]int{}
	}
	s.Charged[caller.ID] += growth
	return nil
}
