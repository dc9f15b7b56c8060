package lifecycle

import (
	"context"
	"encoding/json"
	"iter"

	"github.com/nexusd/nexusd/sdk"
)

const (
	recordPrefix = "record/"
	indexPrefix  = "index/"
	// removedPrefix marks the ids that the owner has removed, which an import must not bring back.
	removedPrefix = "removed/"
	maxRecord     = 512 << 10
	nodeQuota     = 16 << 20
	// minCharge for a new record bounds how many a node can make.
	minCharge = 4 << 10
)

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
			`The stored value %s is damaged. The owner can remove it with "nexusd evolution remove".`, stored.Key)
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
				`The owner can free some with "nexusd evolution remove".`, nodeQuota>>20)
	}
	if s.Charged == nil {
		s.Charged = map[string]int{}
	}
	s.Charged[caller.ID] += growth
	return nil
}
