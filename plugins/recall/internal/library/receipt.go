package library

import (
	"context"
	"slices"

	"github.com/nexusd/nexusd/sdk"
)

const receiptPrefix = "receipt/"

// Receipt records which files on disk are known to have held one revision of a document.
// A file is named by a digest of its place.
type Receipt struct {
	Revision int `json:"revision"`
	// From is the first file that was imported with this text, if that is known.
	From string `json:"from,omitempty"`
	// Copies are the latest others that were imported with it, such as that file after its folder has moved.
	Copies []string `json:"copies,omitempty"`
	// Exports are the latest files that it was exported to. They are apart so that daily exports displace no import.
	Exports []string `json:"exports,omitempty"`
}

// Has reports whether the file is known to have held the revision.
func (r Receipt) Has(file string) bool {
	return r.From == file || slices.Contains(r.Copies, file) || slices.Contains(r.Exports, file)
}

func (r Receipt) put(path string) sdk.Op { return sdk.Put(receiptPrefix+path, encode(r, nil)) }

// Receipts returns a Receipt for each path, which is zero if there is none.
func Receipts(ctx context.Context, paths []string) (map[string]Receipt, error) {
	keys, receipts := make([]string, len(paths)), map[string]Receipt{}
	for i, path := range paths {
		keys[i] = receiptPrefix + path
	}
	for entry, err := range sdk.GetMany(ctx, keys...) {
		var r Receipt
		if err == nil && entry.Version != 0 {
			_, err = decode(entry, &r)
		}
		if err != nil {
			return nil, err
		}
		receipts[entry.Key[len(receiptPrefix):]] = r
	}
	return receipts, nil
}
