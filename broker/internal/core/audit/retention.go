package audit

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/fair"
)

const (
	pruneEvery = time.Hour
	pruneStep  = 1_000

	// ManagementBytes is the least room that a broker gives management records.
	ManagementBytes = 256 << 20
)

// Retention bounds the log. A holder's oldest records go first.
type Retention struct {
	Age time.Duration
	// Bytes is the fair limit that credentials share, and ManagementBytes is for management records alone.
	Bytes, ManagementBytes int64
}

// space counts what each holder has stored.
type space struct {
	Retention
	activity   fair.Usage
	management int64
	// oldest is, for each holder, a time before which it has no part.
	oldest map[string]int64
}

func (s *space) add(p part) {
	if _, known := s.oldest[p.holder]; !known {
		s.oldest[p.holder] = p.at
	}
	s.count(p.holder, p.size)
}

// remove takes a holder's oldest part.
func (s *space) remove(p part) {
	s.oldest[p.holder] = p.at + 1
	if s.count(p.holder, -p.size) == 0 {
		delete(s.oldest, p.holder)
	}
}

func (s *space) count(holder string, size int64) (held int64) {
	if holder == management {
		s.management += size
		return s.management
	}
	s.activity.Add(holder, size)
	return s.activity.Held(holder)
}

// tooOld returns up to pruneStep parts that are past the age.
func (s *space) tooOld(tx store.Tx) (parts []part, err error) {
	limit := time.Now().Add(-s.Age).UnixNano()
	err = tx.ScanKeys(prefix, "", store.Ascending, func(key string) (bool, error) {
		p := parseKey(key)
		if p.at < limit {
			parts = append(parts, p)
		}
		return p.at < limit && len(parts) < pruneStep, nil
	})
	return parts, err
}

// tooMuch returns up to pruneStep of the oldest parts of the holders that have too much.
func (s *space) tooMuch(tx store.Tx) (parts []part, err error) {
	excess := s.activity.Excess(s.Bytes)
	excess[management] = s.management - s.ManagementBytes
	taken := map[string]int64{} // the time of each holder's last part in parts
	byOldest := func(a, b string) int { return cmp.Compare(s.oldest[a], s.oldest[b]) }
	for _, holder := range slices.SortedFunc(maps.Keys(excess), byOldest) {
		if err != nil || excess[holder] <= 0 || len(parts) == pruneStep {
			continue
		}
		// On its way the scan serves the holders that come later, which then need none of their own.
		err = tx.ScanKeys(prefix, before(s.oldest[holder]), store.Ascending, func(key string) (bool, error) {
			p := parseKey(key)
			if excess[p.holder] > 0 && p.at > taken[p.holder] {
				parts, taken[p.holder] = append(parts, p), p.at
				excess[p.holder] -= p.size
			}
			return excess[holder] > 0 && len(parts) < pruneStep, nil
		})
	}
	return parts, err
}

func (l *Log) prune() {
	err := l.deleteAll(l.space.tooOld)
	if err == nil {
		err = l.deleteAll(l.space.tooMuch)
	}
	if err != nil {
		l.log.Error().Err(err).Msg("cannot delete old audit records")
	}
}

func (l *Log) deleteAll(find func(store.Tx) ([]part, error)) error {
	for {
		var parts []part
		err := l.store.Update(context.Background(), func(tx store.Tx) (err error) {
			parts, err = find(tx)
			for _, p := range parts {
				err = cmp.Or(err, tx.Delete(p.key()))
			}
			return err
		})
		if err != nil {
			return err
		}
		for _, p := range parts {
			l.space.remove(p)
		}
		if len(parts) < pruneStep {
			return nil
		}
	}
}
