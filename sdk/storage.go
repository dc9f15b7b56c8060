package sdk

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"iter"

	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

const maxPage = 1024

// Entry is a stored value.
type Entry struct {
	Key   string
	Value []byte
	// Version rises with each write and is never used again. Zero means absent.
	Version uint64
}

func entryOf(e *pb.Entry) Entry { return Entry{e.GetKey(), e.GetValue(), e.GetVersion()} }

// Get reads a key of the plugin's storage. A missing key is a NotFound error, and
// an Entry whose Version suits IfVersion.
func Get(ctx context.Context, key string) (Entry, error) {
	host, handle := hostOf(ctx)
	if err := protocol.CheckKeys(key); err != nil {
		return Entry{}, err
	}
	entry, err := host.Get(ctx, &pb.GetRequest{Handle: handle, Key: key, UserId: callOf(ctx).userID})
	return entryOf(entry), protocol.Decode(ctx, err)
}

// GetJSON reads a key and decodes its value. A missing key is no error: it gives the zero T and version
// zero, which suits IfVersion. A value that does not decode gives encoding/json's error, and its version.
func GetJSON[T any](ctx context.Context, key string) (value T, version uint64, err error) {
	entry, err := Get(ctx, key)
	if Code(err) == NotFound {
		return value, 0, nil
	}
	if err == nil {
		err = json.Unmarshal(entry.Value, &value)
	}
	return value, entry.Version, err
}

// DecodeJSON yields the decoded values of a Scan or a GetMany, and skips missing keys.
func DecodeJSON[T any](entries iter.Seq2[Entry, error]) iter.Seq2[T, error] {
	return func(yield func(T, error) bool) {
		for entry, err := range entries {
			if err == nil && entry.Version == 0 {
				continue
			}
			var value T
			if err == nil {
				err = json.Unmarshal(entry.Value, &value)
			}
			if !yield(value, err) {
				return
			}
		}
	}
}

// GetMany yields an Entry for each key, in their order, in fewer round trips than
// Get. That of a missing key has Version zero. It is no snapshot.
func GetMany(ctx context.Context, keys ...string) iter.Seq2[Entry, error] {
	host, handle := hostOf(ctx)
	return func(yield func(Entry, error) bool) {
		if err := protocol.CheckKeys(keys...); err != nil {
			yield(Entry{}, err)
			return
		}
		for rest := keys; len(rest) > 0; {
			page, err := host.GetMany(ctx, &pb.GetManyRequest{
				Handle: handle, Keys: rest[:min(len(rest), maxPage)], UserId: callOf(ctx).userID,
			})
			if err != nil {
				yield(Entry{}, protocol.Decode(ctx, err))
				return
			}
			for _, entry := range page.GetEntries() {
				if !yield(entryOf(entry), nil) {
					return
				}
			}
			rest = rest[len(page.GetEntries()):]
		}
	}
}

// Range selects keys for Scan.
type Range struct {
	Prefix string
	// After starts the scan past this key.
	After    string
	Reverse  bool
	KeysOnly bool
}

// Scan yields entries in the byte order of their keys. It reads a page at a
// time, so it is no snapshot, and the loop may write.
func Scan(ctx context.Context, r Range) iter.Seq2[Entry, error] {
	host, handle := hostOf(ctx)
	return func(yield func(Entry, error) bool) {
		if err := protocol.CheckKeys(r.Prefix, r.After); err != nil {
			yield(Entry{}, err)
			return
		}
		request := &pb.ScanRequest{
			Handle: handle, Prefix: r.Prefix, After: r.After, Reverse: r.Reverse, KeysOnly: r.KeysOnly,
			UserId: callOf(ctx).userID,
		}
		// Pages start small, since many loops want only the first few.
		for request.Limit = 16; ; request.Limit = min(4*request.Limit, maxPage) {
			page, err := host.Scan(ctx, request)
			if err != nil {
				yield(Entry{}, protocol.Decode(ctx, err))
				return
			}
			for _, entry := range page.GetEntries() {
				request.After = entry.GetKey()
				if !yield(entryOf(entry), nil) {
					return
				}
			}
			if !page.GetMore() {
				return
			}
		}
	}
}

// Op is one step of an Apply.
type Op struct {
	kind      pb.Operation_Kind
	key       string
	value     []byte
	ifVersion *uint64
	userID    string
	err       error // from encoding the value; Apply returns it
}

// Put stores a value.
func Put(key string, value []byte) Op { return Op{kind: pb.Operation_KIND_PUT, key: key, value: value} }

// PutJSON stores a value as json.Marshal encodes it.
func PutJSON(key string, value any) Op {
	encoded, err := json.Marshal(value)
	return Op{kind: pb.Operation_KIND_PUT, key: key, value: encoded, err: err}
}

// PutSealed stores a secret, which is encrypted on disk; its key is not. Get and Scan return it as it was given.
func PutSealed(key string, value []byte) Op {
	return Op{kind: pb.Operation_KIND_PUT_SEALED, key: key, value: value}
}

// Delete removes a key, if it is there.
func Delete(key string) Op { return Op{kind: pb.Operation_KIND_DELETE, key: key} }

// Check changes nothing, but demands that a key has this version.
func Check(key string, version uint64) Op { return Op{key: key}.IfVersion(version) }

// IfVersion demands that the key had this version before the Apply. Zero means absent.
func (op Op) IfVersion(version uint64) Op {
	op.ifVersion = &version
	return op
}

// Apply makes all of the changes, on disk, or none. If a condition does not hold
// it fails with Conflict. It returns the version of the keys that it put.
func Apply(ctx context.Context, ops ...Op) (version uint64, err error) {
	host, handle := hostOf(ctx)
	batch := &pb.Batch{Handle: handle}
	for _, op := range ops {
		if op.err != nil {
			return 0, op.err
		}
		batch.Operations = append(batch.Operations, &pb.Operation{
			Kind: op.kind, Key: op.key, Value: op.value, IfVersion: op.ifVersion,
			UserId: cmp.Or(op.userID, callOf(ctx).userID),
		})
	}
	// The host checks too, but gRPC would refuse some of these first, and less clearly.
	if err := protocol.CheckBatch(batch); err != nil {
		return 0, err
	}
	applied, err := host.Apply(ctx, batch)
	return applied.GetVersion(), protocol.Decode(ctx, err)
}

// ErrRetry makes Update call its function again. Return it on finding that earlier reads are already out of date.
var ErrRetry = errors.New("sdk: the update has to read again")

// Update is an optimistic transaction. prepare reads, and returns operations that are conditional on the
// versions that it read. Update applies them, and calls prepare again whenever another write came first.
// If prepare returns an error or no operations, nothing is written and the version is zero.
func Update(ctx context.Context, prepare func() ([]Op, error)) (version uint64, err error) {
	for ctx.Err() == nil {
		ops, err := prepare()
		if errors.Is(err, ErrRetry) {
			continue
		}
		if err != nil || len(ops) == 0 {
			return 0, err
		}
		if version, err := Apply(ctx, ops...); Code(err) != Conflict {
			return version, err
		}
	}
	return 0, context.Cause(ctx)
}
