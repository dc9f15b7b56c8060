package build

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/plugins/vector/internal/flat"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// digest names a section, an item or a space in storage, in a fixed length.
func digest(parts ...string) string {
	hash := sha256.New()
	for _, part := range parts {
		fmt.Fprintf(hash, "%d:%s", len(part), part)
	}
	return hex.EncodeToString(hash.Sum(nil)[:16])
}

// keyspace is a source's name, which all of its keys start with.
type keyspace string

func (k keyspace) generation() string    { return string(k) + "/generation" }
func (k keyspace) items() string         { return string(k) + "/item/" }
func (k keyspace) vectors() string       { return string(k) + "/vector/" }
func (k keyspace) rebuilds() string      { return string(k) + "/rebuild/" }
func (k keyspace) item(id string) string { return k.items() + digest(id) }

// generation describes all of a source's stored vectors. Without it they are void.
type generation struct {
	Space     string `json:"space"`
	Dimension int    `json:"dimension"`
	Cursor    uint64 `json:"cursor"`
	UpdatedAt string `json:"updated_at,omitempty"`
}

// record is an item whose vectors are all stored. They have keys of their own, so
// that an item of any size is stored, and resumed, a batch at a time.
type record struct {
	ID       string `json:"id"`
	Sequence uint64 `json:"sequence"`
	Parts    []part `json:"sections"`
}

type part struct {
	Digest string `json:"digest"`
	Offset int    `json:"offset"`
}

const floatSize = 4

func encodeVector(vector []float32) []byte {
	encoded, _ := binary.Append([]byte{}, binary.LittleEndian, vector) // floats always encode
	return encoded
}

func decodeVector(encoded []byte) []float32 {
	vector := make([]float32, len(encoded)/floatSize)
	for i := range vector {
		vector[i] = math.Float32frombits(binary.LittleEndian.Uint32(encoded[floatSize*i:]))
	}
	return vector
}

// noRow marks a section that the endpoint refused.
const noRow flat.Row = -1

// store is a source's storage and its copy in memory. One goroutine uses it, and
// the host lets only one Run write at a time, so its writes need no conditions.
type store struct {
	keys  keyspace
	space string
	index *flat.Index

	// loaded is false while memory may differ from storage.
	loaded     bool
	generation generation
	records    map[string]record
	// vectors has the stored ones, by the digest of their section.
	vectors map[string]flat.Row
	// unreferenced are the vectors that no record names.
	unreferenced map[string]bool
	// refused are the items with a refused section.
	refused map[string]bool
}

func isStorageFull(err error) bool {
	return sdk.Code(err) == sdk.QuotaExceeded || sdk.Code(err) == sdk.DiskFull
}

// apply waits for the write even after a cancel, so that it cannot complete after the next builder has loaded.
func (s *store) apply(ctx context.Context, ops ...sdk.Op) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	_, err := sdk.Apply(context.WithoutCancel(ctx), ops...)
	if err != nil && !isStorageFull(err) {
		s.loaded = false
	}
	return err
}

// applyWith writes ops and the generation together.
func (s *store) applyWith(ctx context.Context, next generation, ops ...sdk.Op) error {
	err := s.apply(ctx, append(ops, sdk.PutJSON(s.keys.generation(), next))...)
	if err == nil {
		s.generation = next
	}
	return err
}

// applyEach takes any number of operations, and is not atomic.
func (s *store) applyEach(ctx context.Context, ops []sdk.Op) error {
	for batch := range slices.Chunk(ops, protocol.MaxOperations) {
		if err := s.apply(ctx, batch...); err != nil {
			return err
		}
	}
	return nil
}

func (s *store) has(digest string) bool {
	_, stored := s.vectors[digest]
	return stored
}

// saveVectors keeps vectors of one dimension, for records that are yet to come.
func (s *store) saveVectors(ctx context.Context, embedded map[string][]float32) error {
	next := s.generation
	var ops []sdk.Op
	for digest, vector := range embedded {
		next.Dimension = cmp.Or(next.Dimension, len(vector))
		if len(vector) != 0 && len(vector) != next.Dimension {
			return errDimensionChanged
		}
		ops = append(ops, sdk.Put(s.keys.vectors()+digest, encodeVector(vector)))
	}
	if err := s.applyWith(ctx, next, ops...); err != nil {
		return err
	}
	for digest, vector := range embedded {
		s.cacheVector(digest, vector)
	}
	return nil
}

func (s *store) cacheVector(digest string, vector []float32) {
	s.unreferenced[digest] = true
	s.vectors[digest] = noRow
	if len(vector) > 0 {
		s.vectors[digest] = s.index.AddVector(vector)
	}
}

// commit stores changes whose vectors are saved, and moves the cursor past them.
func (s *store) commit(ctx context.Context, changes []change) error {
	latest := map[string]change{}
	for _, c := range changes {
		latest[c.ID] = c
	}
	next := s.generation
	next.Cursor = changes[len(changes)-1].Sequence
	next.UpdatedAt = time.Now().UTC().Format(time.RFC3339)
	var ops []sdk.Op
	for id, c := range latest {
		if c.deleted {
			ops = append(ops, sdk.Delete(s.keys.item(id)))
		} else {
			ops = append(ops, sdk.PutJSON(s.keys.item(id), c.record))
		}
	}
	if err := s.applyWith(ctx, next, ops...); err != nil {
		return err
	}
	for id, c := range latest {
		if c.deleted {
			s.forget(id)
		} else {
			s.remember(c.record)
		}
	}
	return nil
}

// remove deletes items, and leaves the cursor where it is.
func (s *store) remove(ctx context.Context, ids []string) error {
	var ops []sdk.Op
	for _, id := range ids {
		if _, known := s.records[id]; known {
			ops = append(ops, sdk.Delete(s.keys.item(id)))
			s.forget(id)
		}
	}
	return s.applyEach(ctx, ops)
}

// sweep deletes the unreferenced vectors that none of these changes needs.
func (s *store) sweep(ctx context.Context, coming []change) error {
	unused := maps.Clone(s.unreferenced)
	for _, c := range coming {
		for _, p := range c.Parts {
			delete(unused, p.Digest)
		}
	}
	var ops []sdk.Op
	for digest := range unused {
		ops = append(ops, sdk.Delete(s.keys.vectors()+digest))
		if row := s.vectors[digest]; row != noRow {
			s.index.DropVector(row)
		}
		delete(s.vectors, digest)
		delete(s.unreferenced, digest)
	}
	return s.applyEach(ctx, ops)
}

func (s *store) remember(r record) {
	s.release(r.ID)
	item := flat.Item{ID: r.ID, Sequence: r.Sequence}
	for _, p := range r.Parts {
		delete(s.unreferenced, p.Digest)
		if row := s.vectors[p.Digest]; row != noRow {
			item.Sections = append(item.Sections, flat.Section{Offset: p.Offset, Row: row})
		} else {
			s.refused[r.ID] = true
		}
	}
	s.records[r.ID] = r
	s.index.Put(item)
}

func (s *store) forget(id string) {
	s.release(id)
	s.index.Delete(id)
}

// release needs no count of uses, since a section's digest covers its item's ID.
func (s *store) release(id string) {
	for _, p := range s.records[id].Parts {
		s.unreferenced[p.Digest] = true
	}
	delete(s.records, id)
	delete(s.refused, id)
}

var errDimensionChanged = sdk.Errorf(sdk.Conflict,
	"The endpoint's vectors have a new dimension, so everything is embedded again.")

var errOtherSpace = errors.New("the stored vectors are of other settings")

func (s *store) clear() {
	s.loaded = false
	s.generation = generation{Space: s.space}
	s.records, s.vectors = map[string]record{}, map[string]flat.Row{}
	s.unreferenced, s.refused = map[string]bool{}, map[string]bool{}
	s.index.Clear()
}

// load reads the stored generation, or starts the first. It leaves one of another space alone.
func (s *store) load(ctx context.Context) error {
	s.clear()
	stored, version, err := sdk.GetJSON[generation](ctx, s.keys.generation())
	switch {
	case err != nil && version == 0:
		return err
	case err != nil || version == 0: // damaged or missing
		return s.startGeneration(ctx)
	case stored.Space != s.space:
		return errOtherSpace
	}
	s.generation = stored
	for entry, err := range sdk.Scan(ctx, sdk.Range{Prefix: s.keys.vectors()}) {
		if err != nil {
			return err
		}
		if size := len(entry.Value); size == 0 || size == floatSize*s.generation.Dimension {
			s.cacheVector(strings.TrimPrefix(entry.Key, s.keys.vectors()), decodeVector(entry.Value))
		}
	}
	err = s.loadRecords(ctx)
	s.loaded = err == nil
	return err
}

// loadRecords has a damaged item made again, by reading the source from its start.
func (s *store) loadRecords(ctx context.Context) error {
	for entry, err := range sdk.Scan(ctx, sdk.Range{Prefix: s.keys.items()}) {
		if err != nil {
			return err
		}
		var r record
		if json.Unmarshal(entry.Value, &r) == nil && s.complete(r) {
			s.remember(r)
		} else if err := s.rewind(ctx, sdk.Delete(entry.Key)); err != nil {
			return err
		}
	}
	return nil
}

func (s *store) complete(r record) bool {
	return !slices.ContainsFunc(r.Parts, func(p part) bool { return !s.has(p.Digest) })
}

func (s *store) rewind(ctx context.Context, ops ...sdk.Op) error {
	next := s.generation
	next.Cursor = 0
	return s.applyWith(ctx, next, ops...)
}

// startGeneration deletes everything, the generation first: if it is cut short,
// the next load finishes the job. The first vectors to be saved bring the new one.
func (s *store) startGeneration(ctx context.Context) error {
	s.clear()
	ops := []sdk.Op{sdk.Delete(s.keys.generation())}
	for _, prefix := range []string{s.keys.items(), s.keys.vectors()} {
		for entry, err := range sdk.Scan(ctx, sdk.Range{Prefix: prefix, KeysOnly: true}) {
			if err != nil {
				return err
			}
			ops = append(ops, sdk.Delete(entry.Key))
		}
	}
	err := s.applyEach(ctx, ops)
	s.loaded = err == nil
	return err
}

// discard has the items under prefix embedded again. Their vectors go at once,
// since the usual cause is another model behind the same name.
func (s *store) discard(ctx context.Context, prefix string) error {
	if prefix == "" {
		return s.startGeneration(ctx)
	}
	if err := s.rewind(ctx); err != nil {
		return err
	}
	outside := func(id string) bool { return !strings.HasPrefix(id, prefix) }
	if err := s.remove(ctx, slices.DeleteFunc(slices.Collect(maps.Keys(s.records)), outside)); err != nil {
		return err
	}
	return s.sweep(ctx, nil)
}
