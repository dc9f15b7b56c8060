package library

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"strconv"
	"strings"

	"github.com/nexusd/nexusd/plugins/recall/internal/markdown"
	"github.com/nexusd/nexusd/sdk"
)

// An attachment is any file that is no document, such as an image. It has revisions as a document does, but each holds
// only a Blob, so that moving it or listing it reads none of its bytes.

const (
	// MaxAttachment is the largest, in bytes.
	MaxAttachment = 32 << 20

	blobPrefix = "blob/"
	blobPart   = 512 << 10
	// Parts are stored in batches of about this many bytes.
	blobBatch = 4 << 20
)

// Blob names the bytes of an attachment: their SHA-256 in hex, a space and their size.
type Blob []byte

// BlobOf names content.
func BlobOf(content []byte) Blob {
	return fmt.Appendf(nil, "%x %d", sha256.Sum256(content), len(content))
}

// Size is that of the content.
func (b Blob) Size() int {
	_, size, _ := bytes.Cut(b, []byte(" "))
	n, _ := strconv.Atoi(string(size)) // a purged attachment has none
	return n
}

func (b Blob) digest() string { return string(b[:min(len(b), 2*sha256.Size)]) }

func (b Blob) keys() (keys []string) {
	for part := range (b.Size() + blobPart - 1) / blobPart {
		keys = append(keys, fmt.Sprintf("%s%s/%04x", blobPrefix, b.digest(), part))
	}
	return keys
}

// CheckSize refuses a document or an attachment that is too large.
func CheckSize(path string, size int64) error {
	switch {
	case IsDocument(path) && size > MaxSize:
		return TooLarge(int(size))
	case size > MaxAttachment:
		return sdk.Errorf(sdk.TooLarge, "It has %d bytes, and an attachment may have %d MiB.", size, MaxAttachment>>20)
	}
	return nil
}

// CheckAttachment refuses content that may not be stored.
func CheckAttachment(path string, content []byte) error {
	if err := CheckSize(path, int64(len(content))); err != nil {
		return err
	}
	// Windows saves text as UTF-16, or in a code page. A large file may hold what looks like a key by chance.
	if len(content) <= MaxSize && checkCredentials(markdown.Decode(content)) != nil {
		return sdk.Errorf(credentialRefused,
			"It holds what looks like a key or a token, and Recall is not encrypted. Keep that in a private note.")
	}
	return checkCredentials(path)
}

// StoreBlobs must come before the revisions that name them, with no EraseBlobs in between.
func StoreBlobs(ctx context.Context, contents map[string][]byte) error {
	var ops []sdk.Op
	size := 0
	for blob, content := range contents {
		for i, key := range Blob(blob).keys() {
			part := content[i*blobPart : min((i+1)*blobPart, len(content))]
			ops = append(ops, sdk.Put(key, part))
			if size += len(part); size < blobBatch {
				continue
			}
			if err := applyAll(ctx, ops); err != nil {
				return err
			}
			ops, size = nil, 0
		}
	}
	return applyAll(ctx, ops)
}

// CopyTo writes the file as it was imported or last edited.
func (d Document) CopyTo(ctx context.Context, w io.Writer) error {
	if IsDocument(d.Path) {
		_, err := w.Write(d.File)
		return err
	}
	for part, err := range sdk.GetMany(ctx, Blob(d.File).keys()...) {
		if err == nil && part.Version == 0 {
			err = sdk.Errorf(sdk.NotFound, "The contents of %s are gone.", d.Path)
		}
		if _, errWrite := w.Write(part.Value); cmp.Or(err, errWrite) != nil {
			return cmp.Or(err, errWrite)
		}
	}
	return nil
}

// EraseBlobs erases the bytes that no revision of these attachments names. They must be all there are.
func EraseBlobs(ctx context.Context, attachments []string) error {
	used := map[string]bool{}
	for d, err := range GetMany(ctx, attachments) {
		if err != nil {
			return err
		}
		for r, err := range d.stored(ctx) {
			if err != nil {
				return err
			}
			used[Blob(r.File).digest()] = true
		}
	}
	var ops []sdk.Op
	for entry, err := range sdk.Scan(ctx, sdk.Range{Prefix: blobPrefix, KeysOnly: true}) {
		if err != nil {
			return err
		}
		if !used[Blob(strings.TrimPrefix(entry.Key, blobPrefix)).digest()] {
			ops = append(ops, sdk.Delete(entry.Key))
		}
	}
	return applyAll(ctx, ops)
}
