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

// download is one response with a file. It keeps several chunk reads in flight, and writes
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

func (d *download) serve(ctx context.Context) error {
	if d.response.start == 0 && d.response.end == d.ticket.size {
		d.digest = sha256.New()
	}
	if d.r.Method != http.MethodHead && d.response.end > d.response.start {
		return d.stream(ctx)
	}
	if err := d.node.Link.ReadFile(ctx, d.ticket.at(0), nil, false); err != nil {
		return err
	}
	if d.ticket.size == 0 {
		return d.deliver(nil)
	}
	d.response.sendHeader(d.w)
	return nil
}

func (d *download) stream(ctx context.Context) (err error) {
	credential := d.ticket.holderID
	pacer, err := d.service.join(d.node, credential)
	if err != nil {
		return err
	}
	defer d.service.leave(d.node, credential)
	if !d.service.budget.admit(credential) {
		return fault.New(fault.RateLimited,
			"The broker is serving as many downloads as --download-buffer allows. Try again shortly.")
	}
	defer d.service.budget.release(credential)

	reading, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer func() {
		// The node sends what was asked for even if the client has left. Until that has come, the download
		// stays counted, or a client could queue any amount ahead of others by leaving again and again.
		if errors.Is(err, errClientLeft) || errors.Is(err, context.Canceled) {
			defer time.AfterFunc(d.service.opts.Linger, cancel).Stop()
		} else {
			cancel()
		}
		d.readers.Wait()
		for len(d.queue) > 0 {
			d.discardHead()
		}
	}()
	d.flow = newFlow(pacer, credential)
	d.next = d.response.start
	for d.prefetch(reading); len(d.queue) > 0; d.prefetch(reading) {
		head := d.queue[0]
		select {
		case err = <-head.done:
		case <-ctx.Done():
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if err == nil {
			err = d.deliver(head.data)
		}
		if err != nil {
			return err
		}
		d.flow.consumed(len(head.data))
		d.discardHead()
	}
	return nil
}

// prefetch starts as many reads as the pacer and the budget allow, and at least one.
func (d *download) prefetch(ctx context.Context) {
	allowance, size := d.flow.allowance()
	for d.next < d.response.end && (d.held == 0 || d.held+size/2 <= allowance) {
		for !d.service.budget.resize(d.ticket.holderID, d.held, d.held+size) {
			size /= 2
			if size < wire.MinChunk {
				return
			}
		}
		c := &chunk{buffer: getBuffer(size), done: make(chan error, 1)}
		offset := d.next
		d.next = min(offset+size-offset%wire.MinChunk, d.response.end)
		c.data = (*c.buffer)[:d.next-offset]
		d.queue = append(d.queue, c)
		d.held += size
		ahead := d.flow.readStarted(len(c.data))
		start := time.Now()
		underWay := d.started
		d.readers.Go(func() {
			err := fault.Contain(ctx, func() error {
				return d.node.Link.ReadFile(ctx, d.ticket.at(offset), c.data, underWay)
			})
			d.flow.readFinished(sample{len(c.data), ahead, time.Since(start)}, err == nil)
			c.done <- err
		})
	}
}

func (d *download) discardHead() {
	buffer := d.queue[0].buffer
	size := int64(len(*buffer))
	d.service.budget.resize(d.ticket.holderID, d.held, d.held-size)
	d.queue[0] = nil
	d.queue = d.queue[1:]
	d.held -= size
	putBuffer(buffer)
}

// deliver holds back a file's last chunk unless the whole has the right SHA-256.
func (d *download) deliver(data []byte) error {
	if d.digest != nil {
		d.digest.Write(data)
		last := d.written+int64(len(data)) == d.ticket.size
		if last && [sha256.Size]byte(d.digest.Sum(nil)) != d.ticket.digest {
			return errCorrupt
		}
	}
	if !d.started {
		d.started = true
		d.response.sendHeader(d.w)
	}
	if web.Write(d.w, d.r, data) != nil {
		return errClientLeft
	}
	d.written += int64(len(data))
	return nil
}
