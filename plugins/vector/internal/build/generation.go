package build

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/plugins/vector/internal/flat"
	"github.com/nexusd/nexusd/sdk"
)

var errDimensionChanged = sdk.Errorf(sdk.Conflict,
	"The endpoint's vectors have a new dimension, so everything is embedded again.")

var errOtherSpace = errors.New("the stored vectors are of other settings")

func (s *store) clear() {
	s.loaded, s.generation = false, generation{Space: s.space}
	s.records, s.vectors = map[string]record{}, map[string]flat.Row{}
	s.loose, s.refused = map[string]bool{}, map[string]bool{}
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
	if err := s.loadVectors(ctx); err != nil {
		return err
	}
	err = s.loadRecords(ctx)
	s.loaded = err == nil
	return err
}

func (s *store) loadVectors(ctx context.Context) error {
	for entry, err := range sdk.Scan(ctx, sdk.Range{Prefix: s.keys.vectors()}) {
		if err != nil {
			return err
		}
		if size := len(entry.Value); size == 0 || size == floatSize*s.generation.Dimension {
			s.holdVector(strings.TrimPrefix(entry.Key, s.keys.vectors()), decodeVector(entry.Value))
		}
	}
	return nil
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
	var ids []string
	for id := range s.records {
		if strings.HasPrefix(id, prefix) {
			ids = append(ids, id)
		}
	}
	if err := s.rewind(ctx); err != nil {
		return err
	}
	if err := s.remove(ctx, ids); err != nil {
		return err
	}
	return s.sweep(ctx, nil)
}
