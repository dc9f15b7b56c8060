package filecopy

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strconv"
	"sync"
	"time"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/filename"
	"github.com/nexusd/nexusd/internal/wire"
)

// content writes what is uploaded, from an offset on. It gives the same bytes each time, unless their files change.
type content func(ctx context.Context, w io.Writer, offset int64) error

func (c copier) upload(ctx context.Context, from, to location) (result Result, err error) {
	info, err := os.Stat(from.path)
	if err != nil {
		return result, err
	}
	if !info.IsDir() && !info.Mode().IsRegular() {
		return result, fmt.Errorf("%s is neither a regular file nor a folder", from)
	}
	if err := c.checkRecursive(from, info.IsDir()); err != nil {
		return result, err
	}
	path, err := c.nodeTarget(ctx, to, copyName(from))
	if err != nil {
		return result, err
	}
	arguments := map[string]any{"node_id": to.nodeID, "path": path, "overwrite": c.Overwrite}
	write, expected := fileContent(from.path, info.Size()), info.Size()
	var leftOut wire.LeftOut
	if result.Folder = info.IsDir(); result.Folder {
		tree, err := readTree(ctx, from.path)
		if err != nil {
			return result, err
		}
		write, expected, leftOut = tree.write, tree.size, tree.leftOut
		arguments["archive"] = true
	} else {
		arguments["modified"] = info.ModTime().UTC().Format(time.RFC3339Nano)
		arguments["mode"] = fmt.Sprintf("%04o", filename.Permissions(info))
	}

	// The node verifies the copy by its hash, and finds by it what an earlier command has sent.
	digest, read := sha256.New(), &meter{report: c.Progress, step: "Reading", total: expected}
	if err := write(ctx, io.MultiWriter(digest, read), 0); err != nil {
		return result, err
	}
	sum := hex.EncodeToString(digest.Sum(nil))
	arguments["size_bytes"], arguments["sha256"] = read.done, sum
	var link struct {
		Path, URL string
		Received  int64 `json:"received_bytes"`
	}
	if err := c.call(ctx, wire.UploadTool, arguments, &link); err != nil {
		return result, err
	}
	result.Resumed, result.Stored = link.Received, wire.Stored{Path: link.Path, Size: read.done, SHA256: sum}
	err = c.retry(ctx, func() (int64, error) { return c.put(ctx, link.URL, write, read.done, &result.Stored) })
	if fault.Is(err, fault.FileCorrupt) {
		return result, fmt.Errorf("%w Did %s change while it was copied?", err, from)
	}
	result.LeftOut.Merge(leftOut)
	return result, err
}

func fileContent(path string, size int64) content {
	return func(ctx context.Context, w io.Writer, offset int64) error {
		file, err := os.Open(path)
		if err != nil {
			return err
		}
		defer file.Close()
		n, err := copyAll(ctx, w, io.NewSectionReader(file, offset, size-offset), size-offset)
		if err == nil && offset+n < size {
			return fmt.Errorf("%s shrank while it was copied", path)
		}
		return err
	}
}

// received asks how much of an upload the node has.
func (c copier) received(ctx context.Context, link string) (offset int64, complete bool, err error) {
	request, err := newRequest(ctx, http.MethodHead, link, nil)
	if err != nil {
		return 0, false, err
	}
	response, err := c.Client.RoundTrip(request)
	if err != nil {
		return 0, false, connectionError{err}
	}
	defer response.Body.Close()
	if response.StatusCode == http.StatusOK {
		offset, err = strconv.ParseInt(response.Header.Get("Upload-Offset"), 10, 64)
		return offset, response.Header.Get("Upload-Complete") == "?1", err
	}
	if response.StatusCode >= http.StatusInternalServerError || response.StatusCode == http.StatusTooManyRequests {
		return 0, false, fault.New(fault.Unavailable, "The node cannot be reached.")
	}
	return 0, false, nil // this answer has no body, so it is left to the PUT to say what is wrong
}

// put sends what the node lacks, and returns how much it had.
func (c copier) put(ctx context.Context, link string, write content, size int64, stored *wire.Stored) (int64, error) {
	offset, complete, err := c.received(ctx, link)
	if err != nil || complete {
		return offset, err
	}
	offset = max(min(offset, size-1), 0) // a range cannot be empty
	body, feed := io.Pipe()
	request, err := newRequest(ctx, http.MethodPut, link, http.NoBody)
	if err != nil {
		return offset, err
	}
	if size > 0 {
		request.Body, request.ContentLength = body, size-offset
		request.Header.Set("Content-Range", fmt.Sprintf("bytes %d-%d/%d", offset, size-1, size))
		request.Header.Set("Expect", "100-continue")
	}
	var feeding sync.WaitGroup
	var readErr error
	feeding.Go(func() {
		if size > 0 {
			readErr = write(ctx, io.MultiWriter(feed, &meter{c.Progress, "Uploading", offset, size}), offset)
		}
		feed.CloseWithError(readErr)
	})
	response, err := c.send(request)
	_ = body.Close() // never fails
	feeding.Wait()
	if err != nil {
		if readErr != nil && !errors.Is(readErr, io.ErrClosedPipe) {
			err = readErr
		}
		return offset, err
	}
	defer response.Body.Close()
	*stored = wire.Stored{Path: stored.Path, Size: stored.Size}
	if err := json.NewDecoder(response.Body).Decode(stored); err != nil {
		return offset, connectionError{err}
	}
	return offset, nil
}
