package transfer

import (
	"context"
	"errors"
	"hash"
	"sync"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/link"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

// window holds the chunks that one transfer has on their way from a node or to it, in the order of the file.
// One goroutine uses it.
type window struct {
	service *Service
	route   route
	flow    *flow
	queue   []*chunk
	held    int64 // bytes of the queue's buffers

	// digest, if set before the first chunk, takes each when it has been moved, beside the transfer's goroutine.
	// It may be read once the last chunk has been the head. hashed is closed when it has all that have started.
	digest hash.Hash
	hashed chan struct{}

	// moving outlasts the transfer's own context: see close.
	moving context.Context
	cancel context.CancelFunc
	movers sync.WaitGroup
}

type chunk struct {
	buffer *[]byte
	data   []byte // a prefix of buffer
	done   chan error
}

// openWindow counts a transfer against its credential's shares of the node and of the budget.
func (s *Service) openWindow(ctx context.Context, g grant, direction Direction) (*window, error) {
	r, share := route{g.node, direction}, g.holder.Share()
	pacer, err := s.join(ctx, r, share)
	if err != nil {
		return nil, err
	}
	if !s.budget.admit(share) {
		s.leave(r, share)
		return nil, fault.New(fault.RateLimited,
			"The broker is serving as many transfers as --download-buffer allows. Try again shortly.")
	}
	w := &window{service: s, route: r, flow: newFlow(pacer, share)}
	if direction == Up { // chunks leave as fast as the link takes them, which is the pacer's to judge
		w.flow.readAhead = maxWindow
	}
	w.moving, w.cancel = context.WithCancel(context.WithoutCancel(ctx))
	return w, nil
}

// close ends a transfer whose outcome is err.
func (w *window) close(err error) {
	// Chunks in flight take up the link even if the client has left. Until they have arrived, the transfer
	// stays counted, or a client could queue any amount ahead of others by leaving again and again.
	if errors.Is(err, errClientLeft) || errors.Is(err, context.Canceled) {
		defer time.AfterFunc(w.service.opts.Linger, w.cancel).Stop()
	} else {
		w.cancel()
	}
	w.movers.Wait()
	w.cancel()
	for len(w.queue) > 0 {
		w.pop()
	}
	w.service.budget.release(w.flow.credential)
	w.service.leave(w.route, w.flow.credential)
}

// push adds a chunk, which the caller must start. It returns nil if the pacer or the budget allows no more,
// which they always do while the window is empty.
func (w *window) push() *chunk {
	allowance, size := w.flow.allowance()
	if w.held > 0 && w.held+size/2 > allowance {
		return nil
	}
	for !w.service.budget.resize(w.flow.credential, w.held, w.held+size) {
		if size /= 2; size < wire.MinChunk {
			return nil
		}
	}
	c := &chunk{buffer: link.GetBuffer(size), done: make(chan error, 1)}
	c.data = *c.buffer
	w.queue = append(w.queue, c)
	w.held += size
	return c
}

// start runs move, which takes size bytes of c over the link, and times it for the pacer.
func (w *window) start(c *chunk, size int, move func(context.Context) error) {
	wait := w.flow.chunkStarted(size)
	previous, hashed := w.hashed, make(chan struct{})
	w.hashed = hashed
	w.movers.Go(func() {
		if wait > 0 {
			clock.Sleep(w.moving, wait) // move reports an end
		}
		ahead, start := w.flow.chunkLeaves(size), time.Now()
		err := fault.Contain(w.moving, func() error { return move(w.moving) })
		w.flow.chunkFinished(sample{size, ahead, time.Since(start)}, err == nil && size > 0)
		w.probeIfDue()
		if w.digest != nil {
			if previous != nil {
				<-previous
			}
			w.digest.Write(c.data)
		}
		close(hashed)
		c.done <- err
	})
}

func (w *window) probeIfDue() {
	p := w.flow.pacer
	if sent, due := p.startProbe(time.Now()); due {
		w.movers.Go(func() {
			err := fault.Contain(w.moving, func() error { return p.prober.Probe(w.moving) })
			p.finishProbe(sent, err == nil, time.Now())
		})
	}
}

// headArrived reports whether awaitHead would return at once.
func (w *window) headArrived() bool { return len(w.queue) > 0 && len(w.queue[0].done) > 0 }

// awaitHead returns the first chunk's bytes, once they have been moved. They are valid until pop.
func (w *window) awaitHead(ctx context.Context) (data []byte, err error) {
	start := time.Now()
	select {
	case err = <-w.queue[0].done:
	case <-ctx.Done():
	}
	w.flow.waited += time.Since(start)
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	return w.queue[0].data, err
}

// pop gives up the first chunk.
func (w *window) pop() {
	head := w.queue[0]
	size := int64(len(*head.buffer))
	if w.route.direction == Down {
		w.flow.consumed(len(head.data))
	}
	w.service.budget.resize(w.flow.credential, w.held, w.held-size)
	w.queue[0] = nil
	w.queue = w.queue[1:]
	w.held -= size
	link.PutBuffer(head.buffer)
}
