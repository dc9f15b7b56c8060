package load

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"
)

const downloadTimeout = 3 * time.Minute

// File is a download, and what it must hold.
type File struct {
	Target  Target
	Path    string
	Content []byte

	received atomic.Int64
}

// Received counts the checked bytes of all downloads so far.
func (f *File) Received() int64 { return f.received.Load() }

// Fetch downloads the whole file again and again until window has passed, and at least once.
func (f *File) Fetch(ctx context.Context, window time.Duration) error {
	c, err := f.Target.connect(ctx)
	if err != nil {
		return err
	}
	defer c.Close()
	request := []byte("GET " + f.Path + " HTTP/1.1\r\nHost: " + f.Target.Address + "\r\n\r\n")
	for end := time.Now().Add(window); ; {
		if err := c.exchange(request, downloadTimeout, checker{f}); err != nil || time.Now().After(end) {
			return err
		}
	}
}

// During keeps count downloads going while work runs, and then cuts them off.
func (f *File) During(ctx context.Context, count int, work func() error) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	failures := make([]error, count)
	var running sync.WaitGroup
	for i := range count {
		running.Go(func() {
			if err := f.Fetch(ctx, downloadTimeout); ctx.Err() == nil {
				failures[i] = err
			}
		})
	}
	err := work()
	stop()
	running.Wait()
	return errors.Join(err, cmp.Or(failures...))
}

// checker compares a body with the file as it arrives. That costs no more than
// a checksum, and also covers a download that is cut off.
type checker struct{ *File }

func (c checker) ReadFrom(body io.Reader) (int64, error) {
	block := make([]byte, 64<<10)
	for offset := 0; ; {
		n, err := body.Read(block)
		if !bytes.HasPrefix(c.Content[offset:], block[:n]) {
			return int64(offset), fmt.Errorf("the download has wrong bytes after offset %d", offset)
		}
		offset += n
		c.received.Add(int64(n))
		if errors.Is(err, io.EOF) && offset == len(c.Content) {
			return int64(offset), nil
		} else if err != nil {
			return int64(offset), fmt.Errorf("the download ended after %d of %d bytes: %w", offset, len(c.Content), err)
		}
	}
}
