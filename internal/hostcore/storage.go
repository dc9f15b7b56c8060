package hostcore

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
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
)

// header describes a plugin's storage as a whole.
type header struct {
	// Version is that of the last batch.
	Version uint64 `json:"version"`
	Used    int64  `json:"used"`
	Format  uint32 `json:"format"`
	// UsedBefore is set during a migration, whose writes can then be undone.
	UsedBefore *int64 `json:"used_before,omitempty"`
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

// DataVersion grows with each batch that the plugin writes.
func (s *State) DataVersion() (uint64, error) {
	h, err := readHeader(s.KV)
	return h.Version, err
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

func (s *State) read(tx Tx, key string) (*pb.Entry, error) {
	stored, err := tx.Get(dataPrefix + key)
	if err != nil || stored == nil {
		return nil, cmp.Or[error](err, errNoEntry)
	}
	entry := &pb.Entry{Key: key, Version: versionOf(stored), Value: stored[entryPrefix:]}
	if stored[entryPrefix-1] == 1 {
		entry.Value, err = s.sealer.Open(entry.GetValue(), dataPrefix+key)
	}
	return entry, err
}

// view runs a read of these keys, for a call that is still active.
func (s hostServer) view(handle uint64, keys []string, read func(Tx) error) error {
	_, err := s.lookup(handle)
	if err := cmp.Or(err, protocol.CheckKeys(keys...)); err != nil {
		return err
	}
	return s.KV.View(read)
}

func (s hostServer) Get(_ context.Context, request *pb.GetRequest) (entry *pb.Entry, err error) {
	err = s.view(request.GetHandle(), []string{request.GetKey()}, func(tx Tx) error {
		entry, err = s.read(tx, request.GetKey())
		return err
	})
	return entry, err
}

func (s hostServer) GetMany(_ context.Context, request *pb.GetManyRequest) (*pb.ScanResponse, error) {
	page := &pb.ScanResponse{}
	size := 0
	return page, s.view(request.GetHandle(), request.GetKeys(), func(tx Tx) error {
		for _, key := range request.GetKeys() {
			page.More = len(page.Entries) == pageEntries || size > pageBytes
			if page.More {
				break
			}
			entry, err := s.read(tx, key)
			if errors.Is(err, errNoEntry) {
				entry = &pb.Entry{Key: key}
			} else if err != nil {
				return err
			}
			page.Entries = append(page.Entries, entry)
			size += len(entry.GetValue())
		}
		return nil
	})
}

func (s hostServer) Scan(_ context.Context, request *pb.ScanRequest) (*pb.ScanResponse, error) {
	limit := int(min(cmp.Or(request.GetLimit(), pageEntries), pageEntries))
	after := request.GetAfter()
	if after != "" {
		after = dataPrefix + after
	}
	page := &pb.ScanResponse{}
	size := 0
	return page, s.view(request.GetHandle(), []string{request.GetPrefix(), request.GetAfter()}, func(tx Tx) error {
		prefix := dataPrefix + request.GetPrefix()
		return tx.Scan(prefix, after, request.GetReverse(), func(key string) (more bool, err error) {
			page.More = len(page.Entries) == limit || size > pageBytes
			if page.More {
				return false, nil
			}
			entry := &pb.Entry{Key: strings.TrimPrefix(key, dataPrefix)}
			if !request.GetKeysOnly() {
				entry, err = s.read(tx, entry.GetKey())
			}
			page.Entries = append(page.Entries, entry)
			size += len(entry.GetValue())
			return true, err
		})
	})
}

func (s hostServer) Apply(ctx context.Context, batch *pb.Batch) (*pb.Applied, error) {
	active, release, err := s.acquireWriter(ctx, batch.GetHandle())
	if err != nil {
		return nil, err
	}
	defer release()
	if err := protocol.CheckBatch(batch); err != nil {
		return nil, err
	}
	s.writing.Lock()
	defer s.writing.Unlock()
	// Checked again under the lock, so that no batch of a failed migration lands after its undoing.
	if _, err := s.lookup(batch.GetHandle()); err != nil {
		return nil, err
	}
	if active.ReadOnly {
		return nil, fault.New(fault.Forbidden, "The credential is read-only for this plugin, so nothing was written.")
	}
	applied := &pb.Applied{}
	return applied, changeHeader(s.KV.Update, func(tx Tx, h *header) error {
		before := h.Used
		h.Version++
		applied.Version = h.Version
		for _, op := range batch.GetOperations() {
			if err := s.applyOne(tx, h, op); err != nil {
				return err
			}
		}
		if h.Used > s.Quota && h.Used > before {
			return fault.New(fault.QuotaExceeded,
				"The plugin %s would store more than its quota of %d bytes. Nothing was written. "+
					"Delete some, or raise --plugin-quota.", s.Name, s.Quota)
		}
		return nil
	})
}

func (s *State) applyOne(tx Tx, h *header, op *pb.Operation) error {
	key := dataPrefix + op.GetKey()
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
	h.Used += costOf(op.GetKey(), stored) - costOf(op.GetKey(), old)
	if h.UsedBefore != nil {
		err = saveUndo(tx, op.GetKey(), old)
	}
	return errors.Join(err, put(tx, key, stored))
}

func put(tx Tx, key string, stored []byte) error {
	if len(stored) == 0 {
		return tx.Delete(key)
	}
	return tx.Set(key, stored)
}

// NeedsMigration reports whether a plugin of this format must migrate what is
// stored. No other process of the plugin may run while it does.
func (s *State) NeedsMigration(format uint32) (bool, error) {
	h, err := readHeader(s.KV)
	if err == nil && h.Used > 0 && h.Format > format {
		err = fault.New(fault.Conflict,
			"The stored data of %s has format %d, but this version knows only up to %d. "+
				"Install a newer one, or remove the plugin with --purge.", s.Name, h.Format, format)
	}
	return h.Format != format, err
}

// StoredFormat returns the format of a plugin's data, and whether it has any.
func StoredFormat(kv KV) (format uint32, hasData bool, err error) {
	h, err := readHeader(kv)
	return h.Format, h.Used > 0 || h.UsedBefore != nil && *h.UsedBefore > 0, err
}

// migrate runs start, which is given the stored format, as one transaction
// however many batches it takes: each batch first saves what it replaces.
func (s *State) migrate(format uint32, commit Updater, start func(stored uint32) error) error {
	// The undoing of an earlier one may have failed, for instance on a full disk.
	if err := s.recoverMigration(); err != nil {
		return err
	}
	needed, err := s.NeedsMigration(format)
	if err != nil {
		return err
	}
	if !needed {
		if err := start(format); err != nil {
			return err
		}
		return commit(func(Tx) error { return nil })
	}
	var stored uint32
	err = s.updateHeader(s.KV.Update, func(_ Tx, h *header) error {
		stored = h.Format
		h.UsedBefore = new(h.Used)
		if h.Used == 0 {
			stored = format // there is nothing to migrate
		}
		return nil
	})
	if err == nil {
		err = start(stored)
	}
	if err == nil {
		err = s.updateHeader(commit, func(_ Tx, h *header) error {
			h.Format = format
			h.UsedBefore = nil
			return nil
		})
	}
	if err != nil {
		return errors.Join(err, s.recoverMigration())
	}
	_ = s.recoverMigration() // the migration is committed, and the next start deletes the copies that are left
	return nil
}

func (s *State) updateHeader(update Updater, change func(Tx, *header) error) error {
	s.writing.Lock()
	defer s.writing.Unlock()
	return changeHeader(update, change)
}

// saveUndo keeps what a key held before the migration, behind a byte that lets it be empty.
func saveUndo(tx Tx, key string, old []byte) error {
	if saved, err := tx.Get(undoPrefix + key); err != nil || saved != nil {
		return err
	}
	return tx.Set(undoPrefix+key, append([]byte{0}, old...))
}

// recoverMigration undoes a migration that did not finish, and tidies up after one that
// did. It can be cut short and repeated.
func (s *State) recoverMigration() error {
	s.writing.Lock()
	defer s.writing.Unlock()
	h, err := readHeader(s.KV)
	if err != nil {
		return err
	}
	if h.UsedBefore == nil {
		return deleteEach(s.KV, undoPrefix, doNothing)
	}
	err = deleteEach(s.KV, undoPrefix, func(tx Tx, key string) error {
		saved, err := tx.Get(key)
		if err != nil {
			return err
		}
		return put(tx, dataPrefix+strings.TrimPrefix(key, undoPrefix), saved[1:])
	})
	if err != nil {
		return err
	}
	return changeHeader(s.KV.Update, func(_ Tx, h *header) error {
		h.Used = *h.UsedBefore
		h.UsedBefore = nil
		return nil
	})
}
