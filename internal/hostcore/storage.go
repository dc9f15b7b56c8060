package hostcore

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"maps"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/internal/fault"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

const (
	// A stored entry is its version, whether it is sealed, and its value.
	entryPrefix = 8 + 1
	// entryCost is what a key counts against the quota beyond its bytes.
	entryCost = 64

	pageEntries = 1024
	pageBytes   = 1 << 20
	// prefetchedKeys bounds what is read in vain when a page fills early.
	prefetchedKeys = 128
)

// header describes a plugin's storage as a whole.
type header struct {
	// Version is that of the last batch.
	Version uint64 `json:"version"`
	Used    int64  `json:"used"`
	Format  uint32 `json:"format"`
	// UsedBefore is set during a migration, whose writes can then be undone.
	UsedBefore *int64 `json:"used_before,omitempty"`
	// ByUser has the parts of Used that lie under userPrefix. The rest is the first user's if PerUser is set.
	ByUser       map[string]int64 `json:"by_user,omitempty"`
	ByUserBefore map[string]int64 `json:"by_user_before,omitempty"`
	PerUser      bool             `json:"per_user,omitempty"`
	// Changed is changeCounts for a shared State.
	Changed map[string]uint64 `json:"changed,omitempty"`
}

// spaceOf returns the prefix of a user's keys, or for "" of shared ones.
func spaceOf(userID string) string {
	if userID == "" || userID == protocol.FirstUser {
		return dataPrefix
	}
	return userPrefix + userID + "/"
}

func (h *header) usedBy(userID string) int64 {
	if spaceOf(userID) != dataPrefix {
		return h.ByUser[userID]
	}
	rest := h.Used
	for _, used := range h.ByUser {
		rest -= used
	}
	return rest
}

func (h *header) count(userID string, more int64) {
	h.Used += more
	if spaceOf(userID) == dataPrefix {
		return
	}
	if h.ByUser == nil {
		h.ByUser = map[string]int64{}
	}
	if h.ByUser[userID] += more; h.ByUser[userID] == 0 {
		delete(h.ByUser, userID)
	}
}

func readHeader(kv KV) (h header, err error) {
	err = kv.View(func(tx Tx) error { return getJSON(tx, headerKey, &h) })
	return h, err
}

func changeHeader(update Updater, change func(Tx, *header) error) error {
	return update(func(tx Tx) error {
		var h header
		if err := getJSON(tx, headerKey, &h); err != nil {
			return err
		}
		if err := change(tx, &h); err != nil {
			return err
		}
		return setJSON(tx, headerKey, h)
	})
}

// Used returns the bytes that count against the quota.
func (s *State) Used() (int64, error) {
	h, err := readHeader(s.KV)
	return h.Used, err
}

func versionOf(stored []byte) uint64 {
	if stored == nil {
		return 0
	}
	return binary.BigEndian.Uint64(stored)
}

func costOf(key string, stored []byte) int64 {
	if stored == nil {
		return 0
	}
	return int64(len(key) + len(stored) + entryCost)
}

var errNoEntry = fault.New(fault.NotFound, "Nothing is stored under that key.")

func (s *State) read(tx Tx, space, key string) (*pb.Entry, error) {
	stored, err := tx.Get(space + key)
	if err != nil || stored == nil {
		return nil, cmp.Or[error](err, errNoEntry)
	}
	entry := &pb.Entry{Key: key, Version: versionOf(stored), Value: stored[entryPrefix:]}
	if stored[entryPrefix-1] == 1 {
		entry.Value, err = s.sealer.Open(entry.GetValue(), space+key)
	}
	return entry, err
}

type readRequest interface {
	GetHandle() uint64
	GetUserId() string
}

// view runs a read of these keys, for a call that is still active.
func (s hostServer) view(request readRequest, keys []string, read func(tx Tx, space string) error) error {
	active, err := s.lookup(request.GetHandle())
	if err := cmp.Or(err, protocol.CheckKeys(keys...)); err != nil {
		return err
	}
	userID, err := s.userOf(active, request.GetUserId())
	if err != nil {
		return err
	}
	defer active.useStorage()()
	return s.KV.View(func(tx Tx) error {
		if err := s.in.checkStoredFormat(tx); err != nil {
			return err
		}
		return read(tx, spaceOf(userID))
	})
}

func (s hostServer) Get(_ context.Context, request *pb.GetRequest) (entry *pb.Entry, err error) {
	err = s.view(request, []string{request.GetKey()}, func(tx Tx, space string) error {
		entry, err = s.read(tx, space, request.GetKey())
		return err
	})
	return entry, err
}

// fillPage adds an entry for each of the first keys, until the page is full.
func (s *State) fillPage(page *pb.ScanResponse, tx Tx, space string, keys []string) error {
	size := 0
	for part := range slices.Chunk(keys[:min(len(keys), pageEntries)], prefetchedKeys) {
		whole := make([]string, len(part))
		for i, key := range part {
			whole[i] = space + key
		}
		tx.Prefetch(whole)
		for _, key := range part {
			entry, err := s.read(tx, space, key)
			if errors.Is(err, errNoEntry) {
				entry = &pb.Entry{Key: key}
			} else if err != nil {
				return err
			}
			page.Entries = append(page.Entries, entry)
			if size += len(entry.GetValue()); size > pageBytes {
				return nil
			}
		}
	}
	return nil
}

func (s hostServer) GetMany(_ context.Context, request *pb.GetManyRequest) (*pb.ScanResponse, error) {
	page := &pb.ScanResponse{}
	return page, s.view(request, request.GetKeys(), func(tx Tx, space string) error {
		err := s.fillPage(page, tx, space, request.GetKeys())
		page.More = len(page.Entries) < len(request.GetKeys())
		return err
	})
}

func (s hostServer) Scan(_ context.Context, request *pb.ScanRequest) (*pb.ScanResponse, error) {
	limit := int(min(cmp.Or(request.GetLimit(), pageEntries), pageEntries))
	page := &pb.ScanResponse{}
	return page, s.view(request, []string{request.GetPrefix(), request.GetAfter()}, func(tx Tx, space string) error {
		prefix, after := space+request.GetPrefix(), request.GetAfter()
		if after != "" {
			after = space + after
		}
		var keys []string
		err := tx.Scan(prefix, after, request.GetReverse(), func(key string) (more bool, err error) {
			if page.More = len(keys) == limit; !page.More {
				keys = append(keys, strings.TrimPrefix(key, space))
			}
			return !page.More, nil
		})
		if request.GetKeysOnly() {
			for _, key := range keys {
				page.Entries = append(page.Entries, &pb.Entry{Key: key})
			}
		} else if err == nil {
			err = s.fillPage(page, tx, space, keys)
		}
		page.More = page.More || len(page.Entries) < len(keys)
		return err
	})
}

func (s hostServer) Apply(ctx context.Context, batch *pb.Batch) (*pb.Applied, error) {
	active, release, err := s.acquireWriter(ctx, batch.GetHandle())
	if err != nil {
		return nil, err
	}
	defer release()
	s.writing.Lock()
	defer s.writing.Unlock()
	// Under the lock, so that nothing lands in a removed user's storage after its deletion.
	for _, op := range batch.GetOperations() {
		if op.UserId, err = s.userOf(active, op.GetUserId()); err != nil {
			return nil, err
		}
	}
	if err := protocol.CheckBatch(batch); err != nil {
		return nil, err
	}
	// Checked again under the lock, so that no batch of a failed migration lands after its undoing.
	if _, err := s.lookup(batch.GetHandle()); err != nil {
		return nil, err
	}
	if active.ReadOnly {
		return nil, fault.New(fault.Forbidden, "The credential is read-only for this plugin, so nothing was written.")
	}
	applied := &pb.Applied{}
	keys := []string{headerKey}
	for _, op := range batch.GetOperations() {
		keys = append(keys, spaceOf(op.GetUserId())+op.GetKey())
	}
	update := func(change func(Tx) error) error {
		return s.KV.Update(func(tx Tx) error {
			tx.Prefetch(keys)
			return change(tx)
		})
	}
	err = changeHeader(update, func(tx Tx, h *header) error {
		if s.Shared != nil {
			if err := s.checkShared(active, batch, h); err != nil {
				return err
			}
			h.noteChanges(batch)
		}
		before := *h
		before.ByUser = maps.Clone(h.ByUser)
		h.Version++
		applied.Version = h.Version
		for _, op := range batch.GetOperations() {
			if err := s.applyOne(tx, h, op); err != nil {
				return err
			}
		}
		return s.checkQuota(active.User.GetId(), batch, &before, h)
	})
	for _, op := range batch.GetOperations() {
		if err == nil && op.GetKind() != pb.Operation_KIND_CHECK {
			s.changes.add(op.GetUserId())
		}
	}
	return applied, err
}

// checkQuota holds a member to a share also in another user's storage, which would otherwise be a way to fill it all.
func (s *State) checkQuota(writer string, batch *pb.Batch, before, after *header) error {
	if after.Used > s.Quota && after.Used > before.Used {
		return fault.New(fault.QuotaExceeded,
			"The plugin %s would store more than its quota of %d bytes. Nothing was written. "+
				"Delete some, or raise --plugin-quota.", s.Name, s.Quota)
	}
	for _, op := range batch.GetOperations() {
		id := op.GetUserId()
		// A migration that went past a share would keep the plugin from starting for everybody.
		if id == "" || after.UsedBefore != nil {
			continue
		}
		held, free := after.usedBy(id), s.Quota-after.Used
		if held > before.usedBy(id) && (!s.withinShare(id, held, free) || !s.withinShare(writer, held, free)) {
			return fault.New(fault.QuotaExceeded,
				"A user would have more than their share of the storage of %s. Nothing was written. "+
					"Delete some, or have an admin raise --plugin-quota.", s.Name)
		}
	}
	return nil
}

func (s *State) applyOne(tx Tx, h *header, op *pb.Operation) error {
	key := spaceOf(op.GetUserId()) + op.GetKey()
	old, err := tx.Get(key)
	if err != nil {
		return err
	}
	if op.IfVersion != nil && op.GetIfVersion() != versionOf(old) {
		return fault.New(fault.Conflict, "The key %q has changed since it was read. Nothing was written.", op.GetKey())
	}
	var stored []byte
	version := binary.BigEndian.AppendUint64(nil, h.Version)
	switch op.GetKind() {
	case pb.Operation_KIND_CHECK:
		return nil
	case pb.Operation_KIND_PUT:
		stored = append(append(version, 0), op.GetValue()...)
	case pb.Operation_KIND_PUT_SEALED:
		stored = append(append(version, 1), s.sealer.Seal(op.GetValue(), key)...)
	}
	h.count(op.GetUserId(), costOf(op.GetKey(), stored)-costOf(op.GetKey(), old))
	if id := op.GetUserId(); spaceOf(id) == dataPrefix {
		h.PerUser = id != ""
	}
	if h.UsedBefore != nil {
		err = saveUndo(tx, key, old)
	}
	return errors.Join(err, put(tx, key, stored))
}

func put(tx Tx, key string, stored []byte) error {
	if len(stored) == 0 {
		return tx.Delete(key)
	}
	return tx.Set(key, stored)
}
