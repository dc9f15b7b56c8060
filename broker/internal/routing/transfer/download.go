package transfer

import (
	"context"
	"crypto/sha256"
	"errors"
	"hash"
	"net/http"
	"sync"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

var errClientLeft = fault.New(fault.Cancelled, "The client left, or stopped reading.")

// transfer is one download. It keeps several chunk reads in flight, and writes
// them to the client in order.
type download struct {
	service  *Service
	ticket   ticket
	node     *fleet.Node
	response *response
	w        http.ResponseWriter
	r        *http.Request
	started  bool // the header has gone
	written  int64

	flow    *flow
	digest  hash.Hash // nil for a part of the file
	next    int64     // the first byte that has not been asked for
	queue   []*chunk
	held    int64 // bytes of the queue's buffers
	readers sync.WaitGroup
}

type chunk struct {
	buffer *[]byte
	data   []byte
	done   chan error
}

func (t *download) serve(ctx context.Context) error {
	if t.response.start == 0 && t.response.end == t.ticket.size {
		t.digest = sha256.New()
	}
	if t.r.Method != http.MethodHead && t.response.end > t.response.start {
		return t.stream(ctx)
	}
	if err := t.node.Link.ReadFile(ctx, t.ticket.at(0), nil, false); err != nil {
		return err
	}
	if t.ticket.size == 0 {
		return t.deliver(nil)
	}
	t.response.sendHeader(t.w)
	return nil
}

func (t *download) stream(ctx context.Context) (err error) {
	credential := t.ticket.holderID
	pacer, err := t.service.join(t.node, credential)
	if err != nil {
		return err
	}
	defer t.service.leave(t.node, credential)
	if !t.service.budget.admit(credential) {
		return fault.New(fault.RateLimited,
			"The broker is serving as many downloads as --download-buffer allows. Try again shortly.")
	}
	defer t.service.budget.release(credential)

	reading, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer func() {
		// The node sends what was asked for even if the client has left. Until that has come, the download
		// keeps its place, or a client could queue any amount ahead of others by leaving again and again.
		if errors.Is(err, errClientLeft) || errors.Is(err, context.Canceled) {
			defer time.AfterFunc(t.service.opts.Linger, cancel).Stop()
		} else {
			cancel()
		}
		t.readers.Wait()
		for len(t.queue) > 0 {
			t.discardHead()
		}
	}()
	t.flow, t.next = newFlow(pacer, credential), t.response.start
	for t.prefetch(reading); len(t.queue) > 0; t.prefetch(reading) {
		head := t.queue[0]
		select {
		case err = <-head.done:
		case <-ctx.Done():
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if err == nil {
			err = t.deliver(head.data)
		}
		if err != nil {
			return err
		}
		t.flow.consumed(len(head.data))
		t.discardHead()
	}
	return nil
}

// prefetch starts as many reads as the pacer and the budget allow, and at least one.
func (t *download) prefetch(ctx context.Context) {
	allowance, size := t.flow.allowance()
	for t.next < t.response.end && (t.held == 0 || t.held+size/2 <= allowance) {
		for !t.service.budget.resize(t.ticket.holderID, t.held, t.held+size) {
			size /= 2
			if size < wire.MinChunk {
				return
			}
		}
		c := &chunk{buffer: getBuffer(size), done: make(chan error, 1)}
		offset := t.next
		t.next = min(offset+size-offset%wire.MinChunk, t.response.end)
		c.data = (*c.buffer)[:t.next-offset]
		t.queue, t.held = append(t.queue, c), t.held+size
		ahead, readStarted, started := t.flow.readStarted(len(c.data)), time.Now(), t.started
		t.readers.Go(func() {
			err := fault.Contain(ctx, func() error {
				return t.node.Link.ReadFile(ctx, t.ticket.at(offset), c.data, started)
			})
			t.flow.readFinished(sample{len(c.data), ahead, time.Since(readStarted)}, err == nil)
			c.done <- err
		})
	}
}

func (t *download) discardHead() {
	buffer := t.queue[0].buffer
	size := int64(len(*buffer))
	t.service.budget.resize(t.ticket.holderID, t.held, t.held-size)
	t.queue[0] = nil
	t.queue, t.held = t.queue[1:], t.held-size
	putBuffer(buffer)
}

// deliver holds back a file's last chunk unless the whole has the right SHA-256.
func (t *download) deliver(data []byte) error {
	if t.digest != nil {
		t.digest.Write(data)
		last := t.written+int64(len(data)) == t.ticket.size
		if last && [sha256.Size]byte(t.digest.Sum(nil)) != t.ticket.digest {
			return errCorrupt
		}
	}
	if !t.started {
		t.started = true
		t.response.sendHeader(t.w)
	}
	if web.Write(t.w, t.r, data) != nil {
		return errClientLeft
	}
	t.written += int64(len(data))
	return nil
}
