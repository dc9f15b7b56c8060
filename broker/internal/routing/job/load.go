package job

import (
	"cmp"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/postgres"
)

// countEntries notes how many entries each job has whose keys begin with prefix.
func countEntries(tx store.Tx, prefix string, entries map[string]int) error {
	return tx.ScanKeys(prefix, "", store.Ascending, func(key string) (bool, error) {
		id, name, _ := strings.Cut(strings.TrimPrefix(key, KeyPrefix), "/")
		count := entries[id]
		if name == entryName(count+1) {
			count++
		}
		entries[id] = count
		return true, nil
	})
}

// load puts stored jobs in the table and goes on with them, and has the rest of their keys deleted. With nil it takes
// all that there are.
func (t *Table) load(ids []string) error {
	var jobs, useless []*Job
	err := t.opts.Store.View(t.ctx, func(tx store.Tx) (err error) {
		entries := map[string]int{} // by job
		if ids == nil {
			err = countEntries(tx, KeyPrefix, entries)
		}
		for _, id := range ids {
			entries[id] = 0
			err = cmp.Or(err, countEntries(tx, KeyPrefix+id+"/", entries))
		}
		for id, count := range entries {
			switch j, readErr := t.readJob(tx, id, count); {
			case errors.Is(readErr, postgres.ErrUnreachable), t.ctx.Err() != nil:
				return cmp.Or(readErr, t.ctx.Err())
			case readErr != nil:
				t.opts.Log.Error().Err(readErr).Str("job", id).Msg("a stored job is damaged, and is dropped")
				fallthrough
			case j.caller == nil:
				useless = append(useless, j)
			default:
				jobs = append(jobs, j)
			}
		}
		return err
	})
	if err != nil {
		return err
	}
	if t.opts.Cluster != nil { // a single broker's welcome cancels these
		for _, j := range useless {
			for _, r := range j.rows {
				r.cancelOnNode(cmp.Or(r.Claim, r.Unwanted))
			}
		}
	}
	t.admit(jobs, useless)
	for _, j := range jobs {
		j.resume()
	}
	return nil
}

// readJob returns a job that is in no table, with its input. It has no caller if its credential has ended.
func (t *Table) readJob(tx store.Tx, id string, entries int) (*Job, error) {
	j, err := t.readRecord(tx, id, entries)
	if err != nil || j.running == 0 || j.Call.Private {
		return j, err
	}
	data, err := j.read(tx, inputName)
	if err == nil {
		j.Call.Input, err = decodeInput(data)
	}
	return j, err
}

// readRecord is readJob without the input.
func (t *Table) readRecord(tx store.Tx, id string, entries int) (*Job, error) {
	j := &Job{table: t, id: id, unattended: true}
	j.storage = storage{recorded: true, loaded: true, hasOwner: true, entries: entries}
	if err := j.replay(tx); err != nil {
		return j, err
	}
	j.caller, _ = t.opts.Credentials.Lookup(j.Owner)
	for _, r := range j.rows {
		if r.Tool != "" && j.caller != nil {
			r.permit = t.runner.Permit(r.work())
		}
	}
	return j, nil
}

func (t *Table) admit(jobs, useless []*Job) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.forgotten = append(t.forgotten, useless...)
	for _, j := range jobs {
		size := j.Call.size()
		for _, r := range j.rows {
			size += r.size()
		}
		t.insert(j, size)
	}
	for _, own := range t.byShare {
		slices.SortStableFunc(own, func(a, b *Job) int { return a.Created.Compare(b.Created) })
	}
	t.expire()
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
	return nil
}
