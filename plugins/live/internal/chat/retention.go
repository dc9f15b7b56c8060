package chat

import (
	"cmp"
	"context"
	"fmt"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/protocol"
)

func (s *Service) overLimits(h head) bool {
	keep := s.settings.Get()
	return h.Messages > keep.KeepMessages || h.Bytes > int64(keep.KeepMiB)<<20
}

// trim deletes messages until the rest are within the settings.
func (s *Service) trim(ctx context.Context) (err error) {
	for _, step := range []func(context.Context, eraser) error{s.eraseExpired, s.eraseExcess} {
		for more := true; more && err == nil; {
			err = s.transact(ctx, func(c *change) error {
				e := newEraser(c)
				err := step(ctx, e)
				more = e.full()
				return err
			})
		}
	}
	return err
}

func (s *Service) eraseExpired(ctx context.Context, e eraser) error {
	oldest := s.now().AddDate(0, 0, -s.settings.Get().KeepDays)
	for m, err := range scan[messageRecord](ctx, messagePrefix) {
		if err != nil || e.full() || m.At.After(oldest) {
			return err
		}
		if err := e.erase(ctx, m); err != nil {
			return err
		}
	}
	return nil
}

// eraseExcess takes the oldest messages of whichever thread is the largest, so a flood displaces only itself.
func (s *Service) eraseExcess(ctx context.Context, e eraser) error {
	if !s.overLimits(e.head) {
		return nil
	}
	threads, err := loadAll[threadRecord](ctx, threadPrefix)
	for erasedThrough := map[string]uint64{}; err == nil && s.overLimits(e.head) && !e.full(); {
		largest := s.largest(threads, e.head)
		var oldest []messageRecord
		oldest, _, err = readIndexed(ctx, following(postPrefix(largest.ID), erasedThrough[largest.ID]), 1, 0)
		if len(oldest) == 0 {
			break // another process has written, so this change will not hold
		}
		err = e.erase(ctx, oldest[0])
		erasedThrough[largest.ID] = oldest[0].ID
		*largest = e.threads[largest.ID]
	}
	return err
}

// largest measures by whichever limit is exceeded. A tie goes to the thread that has been quiet longest.
func (s *Service) largest(threads []threadRecord, h head) *threadRecord {
	size := func(t *threadRecord) int64 { return t.Bytes }
	if h.Messages > s.settings.Get().KeepMessages {
		size = func(t *threadRecord) int64 { return int64(t.Messages) }
	}
	// The threads with one other person count together, or that person could spread a flood over many.
	withPerson := map[string]int64{}
	for i := range threads {
		if user := threads[i].otherUser(); user != "" {
			withPerson[user] += size(&threads[i])
		}
	}
	weight := func(t *threadRecord) int64 { return max(size(t), withPerson[t.otherUser()]) }
	largest := &threadRecord{}
	for i := range threads {
		t := &threads[i]
		if cmp.Or(cmp.Compare(weight(t), weight(largest)), cmp.Compare(size(t), size(largest)),
			largest.ActiveAt.Compare(t.ActiveAt)) > 0 {
			largest = t
		}
	}
	return largest
}

// DeleteThread deletes a thread with its messages, also those that no agent has got yet.
// Another person keeps their copy of a shared one.
func (s *Service) DeleteThread(ctx context.Context, idOrName string) (Thread, error) {
	t, err := findThread(ctx, Owner(), idOrName)
	for more := true; more && err == nil; {
		err = s.transact(ctx, func(c *change) error {
			records, _, err := readIndexed(ctx, sdk.Range{Prefix: postPrefix(t.ID)}, MaxPage, pageBytes)
			more = len(records) > 0
			if err == nil && !more {
				_, version, err := sdk.GetJSON[threadRecord](ctx, threadKey(t.ID))
				if version != 0 { // only a group outlasts its messages
					c.Groups--
					c.remove(threadKey(t.ID))
				}
				return err
			}
			for e := newEraser(c); err == nil && len(records) > 0 && !e.full(); records = records[1:] {
				err = e.erase(ctx, records[0])
			}
			return err
		})
	}
	return s.shown(ctx, t, err)
}

// eraser deletes messages in one change, the oldest of a thread first.
type eraser struct {
	*change
	threads   map[string]threadRecord
	mailboxes map[string]storedMailbox
}

type storedMailbox struct {
	mailbox
	version uint64
}

func newEraser(c *change) eraser {
	return eraser{c, map[string]threadRecord{}, map[string]storedMailbox{}}
}

// full reserves operations for the head, and for one more message with its indexes, thread and mailboxes.
func (e eraser) full() bool { return len(e.ops) > protocol.MaxOperations-5-2*maxMembers }

func (e eraser) erase(ctx context.Context, m messageRecord) (err error) {
	values, size := m.entries()
	for key := range values {
		e.remove(key)
	}
	e.Messages--
	e.Bytes -= size
	for _, agent := range m.Recipients {
		err = cmp.Or(err, e.noteDropped(ctx, agent, m.ID))
	}
	return cmp.Or(err, e.updateThread(ctx, m, size))
}

func (e eraser) noteDropped(ctx context.Context, agent string, id uint64) (err error) {
	box, known := e.mailboxes[agent]
	if !known {
		box.mailbox, box.version, err = sdk.GetJSON[mailbox](ctx, mailboxKey(agent))
	}
	if box.version != 0 && id > max(box.Done, box.Dropped) {
		box.Dropped = id
		e.ops[mailboxKey(agent)] = sdk.PutJSON(mailboxKey(agent), box.mailbox).IfVersion(box.version)
	}
	e.mailboxes[agent] = box
	return err
}

func (e eraser) updateThread(ctx context.Context, m messageRecord, size int64) (err error) {
	t, known := e.threads[m.Thread]
	if !known {
		t, _, err = sdk.GetJSON[threadRecord](ctx, threadKey(m.Thread))
	}
	t.Messages--
	t.Bytes -= size
	if m.From != Owner() && m.ID > t.ReadThrough {
		t.Unread--
	}
	if t.Last != nil && t.Last.ID == m.ID {
		t.Last = nil
	}
	e.threads[m.Thread] = t
	if t.Last == nil && t.Kind != Group {
		e.remove(threadKey(m.Thread))
		if t.Kind == Shared {
			e.forgetShared(t)
		}
	} else {
		e.put(threadKey(m.Thread), t)
	}
	return err
}

// warnAboutDeletion says how many messages the owner would lose by lowering a limit.
func (s *Service) warnAboutDeletion(ctx context.Context, current, next settings) (string, error) {
	lowered := next.KeepDays < current.KeepDays || next.KeepMessages < current.KeepMessages ||
		next.KeepMiB < current.KeepMiB
	if err := checkSettings(next); err != nil || !lowered {
		return "", err
	}
	users, err := sdk.Users(ctx)
	if err != nil || len(users) != 1 { // a count, or the lack of a warning, would tell an admin of others' messages
		return "These settings delete each person's messages beyond the new limits, read or not. There is no undo.", err
	}
	ctx = sdk.ForUser(ctx, users[0].ID)
	stored, _, err := sdk.GetJSON[head](ctx, headKey)
	if err != nil {
		return "", err
	}
	left := stored
	oldest := s.now().AddDate(0, 0, -next.KeepDays)
	for m, err := range scan[messageRecord](ctx, messagePrefix) {
		if err != nil {
			return "", err
		}
		if m.At.After(oldest) {
			break
		}
		_, size := m.entries()
		left.Messages--
		left.Bytes -= size
	}
	lost := stored.Messages - min(left.Messages, next.KeepMessages)
	amount := fmt.Sprint(lost)
	// Which messages go for their size depends on the threads, so that count is an estimate.
	if limit := int64(next.KeepMiB) << 20; left.Bytes > limit {
		lost = max(lost, stored.Messages-int(int64(left.Messages)*limit/left.Bytes))
		amount = fmt.Sprint("about ", lost)
	}
	if lost == 0 {
		return "", nil
	}
	return fmt.Sprintf("These settings delete %s of the %d stored messages, read or not. There is no undo.", amount,
		stored.Messages), nil
}
