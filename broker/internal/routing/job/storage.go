package job

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/postgres"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// KeyPrefix begins the keys of all jobs. Backups leave them out.
//
// A job is stored as a journal, so that a change of one row costs the same however many there are:
//
//	job/ID/NUMBER          an entry: what has changed since the one before
//	job/ID/NUMBER.results  the results of that entry's rows, one after the other
//	job/ID/input           the Input, until the job ends
//
// A value that fills a part goes on under its key with +1, +2 and so on.
const KeyPrefix = "job/"

const (
	resultsSuffix = ".results"
	inputName     = "input"
	// partSize is less than the largest value that the store takes.
	partSize = 32 << 20
	// deleteBatch keys fit in one transaction.
	deleteBatch = 500
)

// entry is one write of a job.
type entry struct {
	Time   time.Time        `json:"time"`
	Header *header          `json:"job,omitempty"`
	Rows   map[int]rowState `json:"rows,omitempty"`
}

// location is where a row's result is stored. Entry is zero if it is not.
type location struct {
	Entry  int `json:"entry,omitempty"`
	Offset int `json:"offset,omitempty"`
	Size   int `json:"size"`
}

// storage is how a job stands with the store.
type storage struct {
	// recorded is set once the job is to be stored.
	recorded bool
	// loaded says that another process has stored it.
	loaded bool
	// hasOwner says that a later process could find the job's credential, which those that plugins issue are not.
	hasOwner bool
	// failed is set after a write has failed. The job is then in memory only.
	failed bool
	// cutOff says that it failed because this broker has lost its place in the cluster. The record then stands.
	cutOff bool
	// entries counts those that a later process might load.
	entries int
	// begun and ended count the saves, of which one runs at a time.
	begun, ended int

	headerChanged, inputChanged bool
	changedRows                 []*Row
	// superseded are the calls that their nodes may forget once the changed rows are stored.
	superseded []fleet.SentCall
}

func (s *storage) onDisk() bool { return s.recorded && s.hasOwner && !s.failed }

// survives reports whether the next broker to have the job will find its record.
func (s *storage) survives() bool { return s.onDisk() || s.cutOff && !s.doomed() }

// doomed reports whether the job's id will lead nowhere once this broker has stopped, as it soon must.
func (s *storage) doomed() bool { return s.cutOff && s.entries == 1 }

func (j *Job) key(name string) string { return KeyPrefix + j.id + "/" + name }

func (j *Job) partKey(name string, part int) string {
	if part == 0 {
		return j.key(name)
	}
	return fmt.Sprintf("%s+%d", j.key(name), part)
}

func entryName(number int) string { return fmt.Sprintf("%08d", number) }

// record has the job stored by the next save, and its nodes keep its calls. It needs table.mu.
func (j *Job) record() error {
	if err := j.table.add(j); err != nil || j.storage.recorded || j.Call.Tool == "" {
		return err
	}
	j.storage.recorded = true
	j.markAllChanged()
	return nil
}

// markAllChanged needs table.mu.
func (j *Job) markAllChanged() {
	j.storage.headerChanged, j.storage.inputChanged = true, true
	for _, r := range j.allRows() {
		r.keep()
	}
}

// markChanged needs table.mu.
func (j *Job) markChanged(r *Row) {
	if j.storage.recorded && !r.changed {
		r.changed = true
		j.storage.changedRows = append(j.storage.changedRows, r)
	}
}

// change is what one save writes.
type change struct {
	number int
	entry
	input *Input
	// ends says that no row needs the input any more.
	ends       bool
	results    []mcp.Raw
	stored     []*Row // those that the results belong to
	superseded []fleet.SentCall
}

// save writes what has changed. Rows that change meanwhile share the next write. If a write fails, the job goes on in
// memory, and its record is withdrawn.
func (j *Job) save() {
	if j.awaitTurn() {
		defer j.endTurn()
		j.saveInTurn()
	}
}

// awaitTurn returns false once a save that began after the call has ended. With a plain lock, each row that had waited
// would go on to write the few changes of those behind it.
func (j *Job) awaitTurn() bool {
	s, mu := &j.storage, &j.table.mu
	mu.Lock()
	defer mu.Unlock()
	for needed := s.begun + 1; s.ended < needed; {
		if s.begun == s.ended {
			s.begun++
			return true
		}
		saved := j.saved.Next()
		mu.Unlock()
		<-saved
		mu.Lock()
	}
	return false
}

func (j *Job) endTurn() {
	defer j.lock()()
	j.storage.ended++
	j.saved.Broadcast()
}

func (j *Job) saveInTurn() {
	t := j.table
	unlock := j.lock()
	c, changed := j.takeChange()
	cutOff := j.storage.cutOff
	unlock()
	if changed {
		err := j.commit(c)
		if cutOff = isCutOff(err); err != nil && !cutOff {
			t.opts.Log.Error().Err(err).Str("job", j.id).Msg("cannot store a job; it will not survive a restart")
		}
		j.written(c, err)
	}
	if cutOff { // another broker goes on from the record, and needs the calls that it names
		return
	}
	if j.isStale() { // The stored results stay readable. Without its first entry, the rest is never loaded.
		withdraw := func(tx store.Tx) error { return tx.Delete(j.key(entryName(1))) }
		if t.opts.Store.Update(context.Background(), withdraw) == nil {
			unlock := j.lock()
			j.storage.entries = 0
			unlock()
		}
	}
	for _, sent := range c.superseded {
		sent.Release()
	}
}

// commit waits for a database that is away, until the broker stops: the job's id may have been given out.
func (j *Job) commit(c change) error {
	for {
		err := j.table.opts.Store.Update(context.Background(), func(tx store.Tx) error { return j.write(tx, c) })
		if !errors.Is(err, postgres.ErrUnreachable) || j.table.isStopping() {
			return err
		}
	}
}

// isCutOff reports whether the error of a commit says that this broker will write no more.
func isCutOff(err error) bool {
	return errors.Is(err, postgres.ErrFenced) || errors.Is(err, postgres.ErrUnreachable)
}

// written notes how a write went, and frees the results that are now on disk.
func (j *Job) written(c change, err error) {
	defer j.lock()()
	if !fault.Is(err, fault.DiskFull) { // after any other error, the entry may be there
		j.storage.entries = c.number
	}
	j.storage.cutOff = isCutOff(err)
	if j.storage.failed = err != nil; err == nil {
		for _, r := range c.stored {
			r.Result, r.result = c.Rows[r.index].Result, nil
		}
	}
}

// isStale reports whether the disk has an outdated record, from which a later process could repeat a call.
func (j *Job) isStale() bool {
	defer j.lock()()
	return j.storage.failed && j.storage.entries > 0
}

// takeChange needs table.mu.
func (j *Job) takeChange() (c change, changed bool) {
	s := &j.storage
	rows := s.changedRows
	c.superseded, s.superseded, s.changedRows = s.superseded, nil, nil
	for _, r := range rows {
		r.changed = false
	}
	if !s.onDisk() || j.table.byID[j.id] != j || !s.headerChanged && rows == nil {
		return c, false
	}
	c.number, c.Time, c.Rows = s.entries+1, time.Now(), map[int]rowState{}
	if s.headerChanged {
		c.Header = new(j.header)
	}
	offset := 0
	for _, r := range rows {
		if r.replaced() {
			continue
		}
		state := r.rowState
		switch {
		case j.Call.Private && state.Status != "":
			state.Status, state.Refused, state.Result, state.Error = Failed, false, location{}, errNotStored
			if state.Rounds == 0 {
				state.Error = errArgumentsLost
			}
		case r.result != nil:
			state.Result = location{Entry: c.number, Offset: offset, Size: len(r.result)}
			offset += len(r.result)
			c.results, c.stored = append(c.results, r.result), append(c.stored, r)
		}
		c.Rows[r.index] = state
	}
	c.ends = j.outcomes == len(j.allRows())
	if s.inputChanged && !j.Call.Private && !c.ends {
		c.input = new(j.Call.Input)
	}
	s.headerChanged, s.inputChanged = false, false
	return c, true
}

var errNotStored = fault.New(fault.ResultLost,
	"The call ended, but the broker has restarted since, and does not store this tool's results.")

func (j *Job) write(tx store.Tx, c change) (err error) {
	set := func(name string, value []byte) {
		sealed := j.table.sealer.Seal(value, j.key(name))
		for part := range len(sealed)/partSize + 1 {
			start := part * partSize
			err = cmp.Or(err, tx.Set(j.partKey(name, part), sealed[start:min(start+partSize, len(sealed))]))
		}
	}
	if c.number > 1 && c.results == nil && c.input == nil { // a job that is stored must stay true
		tx.Raise(store.Routine)
	}
	if self := j.table.opts.Cluster.Self(); self != 0 && c.number == 1 {
		err = store.SetJSON(tx, holderPrefix+j.id, holder{Broker: self, Credential: c.Header.Owner})
	}
	set(entryName(c.number), mcp.Encode(c.entry))
	if c.results != nil {
		set(entryName(c.number)+resultsSuffix, slices.Concat(c.results...))
	}
	if c.input != nil {
		set(inputName, c.input.encode())
	} else if c.ends && c.number > 1 {
		keys, scanErr := keysWith(tx, j.key(inputName))
		err = cmp.Or(err, scanErr, deleteKeys(tx, keys))
	}
	return err
}

func keysWith(tx store.Tx, prefix string) (keys []string, _ error) {
	err := tx.ScanKeys(prefix, "", store.Ascending, func(key string) (bool, error) {
		keys = append(keys, key)
		return true, nil
	})
	return keys, err
}

func deleteKeys(tx store.Tx, keys []string) (err error) {
	for _, key := range keys {
		err = cmp.Or(err, tx.Delete(key))
	}
	return err
}

// encode keeps the JSON byte for byte.
func (in Input) encode() []byte {
	members := mcp.Object{
		{Name: "arguments", Value: in.Arguments}, {Name: "extra", Value: in.Extra},
		{Name: "state", Value: in.State}, {Name: "responses", Value: in.Responses},
		{Name: "capabilities", Value: in.Client.Capabilities},
		{Name: "log_level", Value: mcp.Quote(in.Client.LogLevel)},
		{Name: "session", Value: mcp.Quote(in.Client.Session)},
	}
	return slices.DeleteFunc(members, func(m mcp.Member) bool { return len(m.Value) == 0 }).JSON()
}

func decodeInput(data []byte) (Input, error) {
	o, err := mcp.ParseObject(data)
	return Input{
		Arguments: o.Get("arguments"), Extra: o.Get("extra"), State: o.Get("state"), Responses: o.Get("responses"),
		Client: wire.Client{
			Capabilities: o.Get("capabilities"), LogLevel: o.Text("log_level"), Session: o.Text("session"),
		},
	}, err
}

func (j *Job) read(tx store.Tx, name string) ([]byte, error) {
	sealed, err := tx.Get(j.key(name))
	for part := 1; err == nil && len(sealed) == part*partSize; part++ {
		var more []byte
		more, err = tx.Get(j.partKey(name, part))
		sealed = append(sealed, more...)
	}
	if err != nil {
		return nil, err
	}
	return j.table.sealer.Open(sealed, j.key(name))
}

func (t *Table) deleteForgotten() {
	t.mu.Lock()
	jobs := t.forgotten
	t.forgotten = nil
	t.mu.Unlock()
	if err := t.delete(jobs); errors.Is(err, postgres.ErrUnreachable) {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.forgotten = append(t.forgotten, jobs...)
	} else if err != nil && !isCutOff(err) {
		t.opts.Log.Error().Err(err).Msg("cannot delete old jobs; the next start tries again")
	}
}

// delete takes each job's first entry first, so that a crash or a failure leaves nothing that would be loaded in part.
func (t *Table) delete(jobs []*Job) error {
	var keys []string
	for _, j := range jobs {
		j.save() // it writes nothing, but waits for a write that is under way
		if err := t.opts.Store.View(context.Background(), func(tx store.Tx) error {
			own, err := keysWith(tx, j.key(""))
			keys = append(keys, own...)
			return err
		}); err != nil {
			return err
		}
		if t.opts.Cluster != nil { // last, since it leads to the rest
			keys = append(keys, holderPrefix+j.id)
		}
	}
	for batch := range slices.Chunk(keys, deleteBatch) {
		err := t.opts.Store.Update(context.Background(), func(tx store.Tx) error { return deleteKeys(tx, batch) })
		if err != nil {
			return err
		}
	}
	return nil
}
