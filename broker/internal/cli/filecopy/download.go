package filecopy

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/disk"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

// published is the result of file_publish. Older nodes and AgentDocks give neither Modified nor Mode.
type published struct {
	URL      string
	Via      string `json:"download_via"`
	Size     int64  `json:"size_bytes"`
	SHA256   string
	Archive  bool
	Modified time.Time
	Mode     string
	Hidden   int          `json:"hidden_left_out"`
	LeftOut  wire.LeftOut `json:"left_out"`
}

func (p published) attributes() disk.Attributes {
	attributes := disk.Attributes{Modified: p.Modified}
	if mode, err := strconv.ParseUint(p.Mode, 8, 32); err == nil {
		attributes.Mode = new(fs.FileMode(mode))
	}
	return attributes
}

func (c copier) download(ctx context.Context, from, to location) (result Result, err error) {
	// What can be refused is refused before the node makes its snapshot.
	_, isFolder := c.list(ctx, from, from.path)
	if err := c.checkRecursive(from, isFolder); err != nil {
		return result, err
	}
	target, err := findLocalTarget(to, copyName(from), c.Overwrite)
	if err != nil {
		return result, err
	}
	var file published
	err = c.call(ctx, wire.PublishTool, map[string]any{"node_id": from.nodeID, "path": cmp.Or(from.path, ".")}, &file)
	if err != nil {
		return result, err
	}
	if digest, _ := hex.DecodeString(file.SHA256); file.Via != "nexusd" || len(digest) != sha256.Size {
		return result, fmt.Errorf("%s published nothing that this broker can download", from.node)
	}
	defer c.discard(ctx, file.URL)
	if err := cmp.Or(c.checkRecursive(from, file.Archive), target.admits(file.Archive)); err != nil {
		return result, err
	}
	part, err := target.openPart(file.SHA256)
	if err != nil {
		return result, err
	}
	defer part.close()
	if result.Resumed, err = c.fetch(ctx, file, part.file); err != nil {
		part.keep = isTransient(err) || ctx.Err() != nil
		return result, err
	}
	if result.Folder = file.Archive; result.Folder {
		result.Stored, err = part.unpack(ctx)
		result.LeftOut.Merge(file.LeftOut)
		result.LeftOut.Hidden = file.Hidden
		part.keep = err != nil && ctx.Err() != nil
	} else {
		result.Stored = wire.Stored{Size: file.Size, SHA256: file.SHA256}
		err = part.commit(file.attributes())
	}
	result.Path = target.path
	return result, err
}

// discard frees the node's disk of a snapshot, which would otherwise stay until it expires.
func (c copier) discard(ctx context.Context, link string) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 3*time.Second)
	defer cancel()
	_, _ = api.DiscardLink.Send(ctx, c.Client, api.DiscardRequest{URL: link}) // it expires anyway
}

// fetch fills part with the published file and verifies it. It returns how much of it was there already.
func (c copier) fetch(ctx context.Context, file published, part *os.File) (resumed int64, err error) {
	info, err := part.Stat()
	if err != nil {
		return 0, err
	}
	resumed = min(info.Size(), file.Size)
	if err = c.fetchFrom(ctx, file, part, resumed); errors.Is(err, errWrongHash) && resumed > 0 {
		return 0, c.fetchFrom(ctx, file, part, 0) // a power cut may have damaged what was there
	}
	return resumed, err
}

var errWrongHash = fault.New(fault.FileCorrupt, "The bytes that arrived do not match the file's SHA-256.")

func (c copier) fetchFrom(ctx context.Context, file published, part *os.File, offset int64) error {
	digest := sha256.New()
	if _, err := part.Seek(0, io.SeekStart); err != nil {
		return err
	}
	_, err := copyAll(ctx, io.MultiWriter(digest, &meter{c.Progress, "Reading", 0, offset}), part, offset)
	if err := cmp.Or(err, part.Truncate(offset)); err != nil {
		return err
	}
	received := &meter{c.Progress, "Downloading", offset, file.Size}
	err = c.retry(ctx, func() (int64, error) {
		err := c.get(ctx, file, io.MultiWriter(part, digest, received), received.done)
		return received.done, err
	})
	if err == nil && !strings.EqualFold(hex.EncodeToString(digest.Sum(nil)), file.SHA256) {
		return errWrongHash
	}
	return err
}

// get writes the file from an offset on.
func (c copier) get(ctx context.Context, file published, w io.Writer, offset int64) error {
	if offset == file.Size {
		return nil
	}
	request, err := newRequest(ctx, http.MethodGet, file.URL, nil)
	if err != nil {
		return err
	}
	if offset > 0 {
		request.Header.Set("Range", fmt.Sprintf("bytes=%d-", offset))
	}
	response, err := c.send(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	_, err = copyAll(ctx, w, responseBody{response.Body}, file.Size-offset)
	return err
}

// responseBody tells a failure to receive from a failure to store.
type responseBody struct{ io.Reader }

func (b responseBody) Read(p []byte) (int, error) {
	n, err := b.Reader.Read(p)
	if err != nil && err != io.EOF {
		err = connectionError{fmt.Errorf("the download was cut: %w", err)}
	}
	return n, err
}
