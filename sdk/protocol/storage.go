package protocol

import (
	"unicode/utf8"

	"github.com/nexusd/nexusd/internal/fault"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
)

// The limits of storage.
const (
	MaxKey        = 512
	MaxValue      = 4 << 20
	MaxOperations = 256
	MaxBatch      = 16 << 20
)

// CheckKeys refuses what cannot be a key, or the start of one.
func CheckKeys(keys ...string) error {
	for _, key := range keys {
		if len(key) > MaxKey || !utf8.ValidString(key) {
			return fault.New(fault.InvalidArgument, "A storage key must be UTF-8 text of at most %d bytes.", MaxKey)
		}
	}
	return nil
}

// CheckBatch refuses a batch that is past a limit, or names a key twice.
func CheckBatch(batch *pb.Batch) error {
	seen, size := map[string]bool{}, 0
	for _, op := range batch.GetOperations() {
		if err := CheckKeys(op.GetKey()); err != nil {
			return err
		}
		if op.GetKey() == "" || seen[op.GetKey()] || pb.Operation_Kind_name[int32(op.GetKind())] == "" {
			return fault.New(fault.InvalidArgument,
				"Each operation of a batch needs a known kind, and a key of its own that is not empty.")
		}
		seen[op.GetKey()], size = true, size+len(op.GetValue())
		if len(op.GetValue()) > MaxValue || size > MaxBatch || len(seen) > MaxOperations {
			return fault.New(fault.RequestTooLarge,
				"A value may be %d MiB, and a batch %d MiB in %d operations. Nothing was written.",
				MaxValue>>20, MaxBatch>>20, MaxOperations)
		}
	}
	return nil
}
