package job

import (
	"cmp"
	"encoding/json"
	"maps"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
)

// load puts the stored jobs in the table, and has the rest of their keys deleted.
func (t *Table) load() (jobs []*Job, err error) {
	var useless []*Job
	err = t.opts.Store.View(t.ctx, func(tx store.Tx) error {
		entries := map[string]int{} // by job
		err := tx.ScanKeys(KeyPrefix, "", store.Ascending, func(key string) (bool, error) {
			id, name, _ := strings.Cut(strings.TrimPrefix(key, KeyPrefix), "/")
			count := entries[id]
			if name == entryName(count+1) {
				count++
			}
			entries[id] = count
			return true, nil
		})
		for id, count := range entries {
			j := &Job{table: t, id: id, unattended: true}
			j.storage = storage{recorded: true, hasOwner: true, entries: count}
			if err := j.replay(tx); err != nil {
				t.opts.Log.Error().Err(err).Str("job", id).Msg("a stored job is damaged, and is dropped")
			} else if j.caller, _ = t.opts.Credentials.Lookup(j.Owner); j.caller != nil {
				jobs = append(jobs, j)
				continue
			}
			useless = append(useless, j)
		}
		return err
	})
	slices.SortFunc(jobs, func(a, b *Job) int { return a.Created.Compare(b.Created) })
	t.mu.Lock()
	defer t.mu.Unlock()
	t.forgotten = useless
	for _, j := range jobs {
		size := j.Call.size()
		for _, r := range j.rows {
			size += r.size()
		}
		t.insert(j, size)
	}
	t.expire()
	return jobs, err
}

// replay reads a job's journal. A job without entries is left without an owner.
func (j *Job) replay(tx store.Tx) error {
	states := map[int]rowState{}
	for number := range j.storage.entries {
		var e entry
		data, err := j.read(tx, entryName(number+1))
		if err := cmp.Or(err, json.Unmarshal(data, &e)); err != nil {
			return err
		}
		if e.Header != nil {
			j.header = *e.Header
		}
		maps.Copy(states, e.Rows)
		j.updated = e.Time
	}
	for index := range len(states) {
		r := &j.first
		if j.isFleet() {
			r = &Row{}
		}
		*r = Row{job: j, index: index, rowState: states[index], ended: states[index].Status != ""}
		j.rows = append(j.rows, r)
		j.resultSize += int64(r.Result.Size)
		if r.ended {
			j.outcomes++
		} else {
			j.running++
		}
	}
	if j.running == 0 || j.Call.Private {
		return nil
	}
	data, err := j.read(tx, inputName)
	if err == nil {
		j.Call.Input, err = decodeInput(data)
	}
	return err
}
