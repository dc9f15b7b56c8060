package hostcore

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/nexusd/nexusd/internal/fault"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
)

// Sharing is for a KV on which several brokers have a State. Only the one that has called TakeOver may migrate, remove
// users and deliver events.
type Sharing interface {
	// CredentialsChanged returns when the other States have run ReloadCredentials.
	CredentialsChanged()
	// Subscribed tells of a change in what a process listens for.
	Subscribed()
}

// TakeOver undoes a migration that the last broker in charge did not finish, and loads the events that it left.
func (s *State) TakeOver() error {
	s.Yield()
	if err := s.recoverMigration(); err != nil {
		return err
	}
	_, err := s.CollectEvents()
	return err
}

// Yield waits for the write under way, and forgets the events. No Instance may be delivering them.
func (s *State) Yield() {
	s.writing.Lock()
	defer s.writing.Unlock()
	s.inbox.adding.Lock()
	defer s.inbox.adding.Unlock()
	s.inbox.mu.Lock()
	defer s.inbox.mu.Unlock()
	s.inbox.last, s.inbox.queue = 0, nil
	clear(s.inbox.counts)
}

// QueueEvents stores events for CollectEvents, on whichever broker that runs. Their order is that of the commits.
func (s *State) QueueEvents(events []*pb.Event, update Updater) (err error) {
	for chunk := range slices.Chunk(events, eventsPerWrite) {
		err = errors.Join(err, update(func(tx Tx) error {
			var last uint64
			if err := getJSON(tx, lastEventKey, &last); err != nil {
				return err
			}
			// The time is past any number that a single broker has given, before a restore.
			last = max(last, uint64(time.Now().UnixNano()))
			for _, e := range chunk {
				last++
				data, err := proto.Marshal(plainEvent(e))
				if err := cmp.Or(err, tx.Set(eventKey(last), data)); err != nil {
					return err
				}
			}
			return setJSON(tx, lastEventKey, last)
		}))
	}
	return err
}

func eventKey(number uint64) string { return fmt.Sprintf("%s%016x", eventPrefix, number) }

// CollectEvents takes the newly stored events for delivery, and counts the older ones that gave way.
func (s *State) CollectEvents() (dropped int, err error) {
	s.inbox.adding.Lock()
	defer s.inbox.adding.Unlock()
	displaced, err := s.loadEvents()
	for chunk := range slices.Chunk(displaced, eventsPerWrite) {
		err = cmp.Or(err, s.deleteEvents(chunk...))
	}
	return len(displaced), err
}

// Subscription returns the patterns to which the process has narrowed its events, or nil if it has not.
func (in *Instance) Subscription() *[]string { return in.subscription.Load() }

// Join is Start for a further process, beside the one that has migrated the data.
func (in *Instance) Join(ctx context.Context, cacheDir string) error {
	if err := in.state.KV.View(in.checkStoredFormat); err != nil {
		return err
	}
	settings, err := in.startSettings()
	if err != nil {
		return err
	}
	return in.start(ctx, settings, cacheDir, in.GetStorageFormat())
}

func (in *Instance) checkStoredFormat(tx Tx) error {
	if in.state.Shared == nil {
		return nil
	}
	var h header
	if err := getJSON(tx, headerKey, &h); err != nil {
		return err
	}
	return in.checkFormat(&h)
}

// checkFormat keeps a process from data that one on another broker is migrating, or has migrated.
func (in *Instance) checkFormat(h *header) error {
	if in.state.Shared == nil || in.starting.Load() || h.UsedBefore == nil && h.Format == in.GetStorageFormat() {
		return nil
	}
	return fault.New(fault.PluginUnavailable,
		"Another version of %s is taking over its data, so this one cannot use it. Try again shortly.", in.GetName())
}

// checkShared repeats, within a batch's transaction, the checks that s.writing cannot keep true on other brokers.
func (s hostServer) checkShared(active *activeCall, batch *pb.Batch, h *header) error {
	for _, op := range batch.GetOperations() {
		if _, err := s.userOf(active, op.GetUserId()); err != nil {
			return err
		}
	}
	if active.ctx.Err() != nil {
		return errExpiredHandle
	}
	return s.in.checkFormat(h)
}

type storageWatchKey struct{}

// WatchStorage has begin and its end called around each use of the storage for the call that runs in ctx.
func WatchStorage(ctx context.Context, begin func() (end func())) context.Context {
	return context.WithValue(ctx, storageWatchKey{}, begin)
}

func (c *activeCall) useStorage() (end func()) {
	if begin, watched := c.ctx.Value(storageWatchKey{}).(func() func()); watched {
		return begin()
	}
	return func() {}
}

// sharedChanges is ChangesFor, for changes that any broker makes.
func (s *State) sharedChanges(userID string) uint64 {
	h, _ := readHeader(s.KV) // after a failure it only differs
	settings := s.SettingsRevision()
	return h.Changed[""] + h.Changed[userID] + binary.BigEndian.Uint64(settings[:])
}

func (h *header) noteChanges(batch *pb.Batch) {
	if h.Changed == nil {
		h.Changed = map[string]uint64{}
	}
	for _, op := range batch.GetOperations() {
		if op.GetKind() != pb.Operation_KIND_CHECK {
			h.Changed[op.GetUserId()]++
		}
	}
}

// fenceUser makes a batch that another broker has begun for a removed user start again, and so find them gone.
func (s *State) fenceUser(id string) error {
	if s.Shared == nil {
		return nil
	}
	return s.updateHeader(s.KV.Update, func(_ Tx, h *header) error {
		delete(h.Changed, id)
		return nil
	})
}

// shareCredentials must not run under s.writing, which the others' reloading may be waiting for in turn.
func (s *State) shareCredentials(failure *error) {
	if s.Shared != nil && *failure == nil {
		s.Shared.CredentialsChanged()
	}
}
