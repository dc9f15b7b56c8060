package wire

import (
	"encoding/binary"
	"errors"
	"io"
	"runtime"
	"slices"
	"sync"

	"github.com/nexusd/nexusd/internal/fair"
)

const (
	// Past maxBacklog the link is given up. Calls survive that.
	maxBacklog = 64 << 20
	// Past congestionLimit, frames that may be lost are dropped.
	congestionLimit = 1 << 20
	batchFrames     = 16
)

var errBacklog = errors.New("the peer has stopped reading")

// buffers lends write buffers, so that an idle link holds none.
var buffers = sync.Pool{New: func() any { return new([]byte) }}

func putBuffer(buffer *[]byte) {
	if cap(*buffer) <= congestionLimit {
		*buffer = (*buffer)[:0]
		buffers.Put(buffer)
	}
}

// outbox queues frames for a stream without ever blocking the sender. Frames queued close together leave in one write,
// from a goroutine that exists only while there is something to write.
type outbox struct {
	stream io.Writer
	fail   func(error)
	writer sync.WaitGroup

	compressor compressor

	mu    sync.Mutex
	small *[]byte // encoded frames, or nil
	// transfers leave side by side, and waiting ones follow in their order, as far as turns allows.
	transfers, waiting []*queuedFrame
	turns              fair.Usage
	// backlog has the credentials' small frames that did not fit in the next batch, in their order.
	backlog      []queuedFrame
	backlogBytes fair.Usage
	frames       int // queued since the last batch
	writing      bool
	closed       bool
}

// queuedFrame is a frame that waits its turn, or leaves in pieces.
type queuedFrame struct {
	Frame
	credential string
	sent       int // bytes of the payload, before compression
	section
}

// Send queues a frame and never blocks. A large payload must not change afterwards, and later
// small frames may overtake it.
func (o *outbox) Send(f Frame) {
	if f.Large() {
		o.SendFor("", f)
		return
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	o.queue(f)
	o.wake()
}

// SendFor queues a frame that takes turns with other credentials'. Its payload
// must not change afterwards, and the frames of Send may overtake it.
func (o *outbox) SendFor(credential string, f Frame) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.queueFor(credential, f)
}

// OfferFor is SendFor for a small frame that is dropped if the credential has a long backlog.
func (o *outbox) OfferFor(credential string, f Frame) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if !f.Large() && o.backlogBytes.Held(credential) < congestionLimit {
		o.queueFor(credential, f)
	}
}

func (o *outbox) queueFor(credential string, f Frame) {
	switch {
	case o.closed:
	case f.Large():
		o.removeBacklog(func(t queuedFrame) bool { // a call's notices must not follow its result
			if t.ID == f.ID {
				o.queue(t.Frame)
			}
			return t.ID == f.ID
		})
		o.waiting = append(o.waiting, &queuedFrame{Frame: f, credential: credential})
		o.startTransfers()
	case len(o.backlog) > 0 || len(*o.buffer()) >= pieceSize:
		o.backlog = append(o.backlog, queuedFrame{Frame: f, credential: credential})
		o.backlogBytes.Add(credential, f.size())
	default:
		o.queue(f)
	}
	o.wake()
}

// removeBacklog removes the frames that take picks.
func (o *outbox) removeBacklog(take func(queuedFrame) bool) {
	o.backlog = slices.DeleteFunc(o.backlog, func(t queuedFrame) bool {
		taken := take(t)
		if taken {
			o.backlogBytes.Release(t.credential, t.size())
		}
		return taken
	})
	if len(o.backlog) == 0 {
		o.backlog = nil
	}
}

// promoteBacklog moves about limit bytes of each credential's backlog into the next batch.
func (o *outbox) promoteBacklog(limit int64) {
	if len(o.backlog) == 0 {
		return
	}
	moved := map[string]int64{}
	o.removeBacklog(func(t queuedFrame) bool {
		fits := moved[t.credential] < limit
		if fits {
			moved[t.credential] += t.size()
			o.queue(t.Frame)
		}
		return fits
	})
}

// SendLast queues a small frame behind all the small ones that wait.
func (o *outbox) SendLast(f Frame) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.promoteBacklog(maxBacklog)
	o.queue(f)
	o.wake()
}

// SendWhole queues a frame of any size so that no later one overtakes it. No large frame may be on its way.
func (o *outbox) SendWhole(f Frame) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if f.Large() {
		o.queue(Frame{kindBegin, f.ID, f.announcement()})
		for piece := range slices.Chunk(f.Payload, pieceSize) {
			o.queue(Frame{kindPiece, f.ID, piece})
		}
	} else {
		o.queue(f)
	}
	o.wake()
}

func (f Frame) announcement() []byte {
	return binary.BigEndian.AppendUint32([]byte{byte(f.Kind)}, uint32(len(f.Payload)))
}

func (o *outbox) startTransfers() {
	o.waiting = slices.DeleteFunc(o.waiting, func(t *queuedFrame) bool {
		starts := o.turns.Take(maxTransfers/2, t.credential, 1)
		if starts {
			o.transfers = append(o.transfers, t)
		}
		return starts
	})
}

// endTransfer gives the turn of the transfer at i to one that waits.
func (o *outbox) endTransfer(i int) {
	o.turns.Release(o.transfers[i].credential, 1)
	o.transfers = slices.Delete(o.transfers, i, i+1)
	o.startTransfers()
}

// Offer queues a small frame unless the stream is congested.
func (o *outbox) Offer(f Frame) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if !f.Large() && (o.small == nil || len(*o.small) < congestionLimit) {
		o.queue(f)
		o.wake()
	}
}

// SendLater queues a small frame to leave with the next one, or with the heartbeat.
func (o *outbox) SendLater(f Frame) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.queue(f)
}

// Abort withdraws what still waits, or is left, of the frames with this id.
func (o *outbox) Abort(id uint64) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.removeBacklog(func(t queuedFrame) bool { return t.ID == id })
	hasID := func(t *queuedFrame) bool { return t.ID == id }
	o.waiting = slices.DeleteFunc(o.waiting, hasID)
	i := slices.IndexFunc(o.transfers, hasID)
	if i < 0 {
		return
	}
	if o.transfers[i].sent > 0 {
		o.queue(Frame{Kind: kindAbort, ID: id})
	}
	o.endTransfer(i)
}

func (o *outbox) queue(f Frame) {
	switch {
	case o.closed:
	case len(*o.buffer()) > maxBacklog:
		o.closed = true
		o.fail(errBacklog)
	default:
		*o.small = appendFrame(*o.small, f.Kind, f.ID, f.Payload)
	}
}

func (o *outbox) buffer() *[]byte {
	if o.small == nil {
		o.small = buffers.Get().(*[]byte)
	}
	return o.small
}

// wake starts a writer that first lets other senders run, which saves many writes
// under load. Once a batch is worth sending, one that does not wait overtakes it:
// if all calls moved as one batch, each end would idle while the other worked.
func (o *outbox) wake() {
	o.frames++
	switch {
	case o.closed || o.writing:
	case o.frames == 1:
		o.writer.Go(o.yieldAndWrite)
	case o.frames == batchFrames:
		o.writer.Go(o.write)
	}
}

func (o *outbox) yieldAndWrite() {
	runtime.Gosched()
	o.write()
}

// write empties the queue, unless another goroutine is doing so.
func (o *outbox) write() {
	for batch := o.nextBatch(false); batch != nil; batch = o.nextBatch(true) {
		err := o.writeBatch(*batch)
		putBuffer(batch)
		if err != nil {
			o.fail(err)
			return
		}
	}
}

// nextBatch takes the small frames, and a piece's worth of each backlog and each transfer.
func (o *outbox) nextBatch(isWriter bool) *[]byte {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.writing && !isWriter {
		return nil
	}
	o.frames = 0
	o.promoteBacklog(pieceSize)
	o.writing = !o.closed && (o.small != nil || len(o.transfers) > 0)
	if !o.writing {
		return nil
	}
	batch := o.buffer()
	o.small = nil
	for _, t := range o.transfers {
		*batch = o.compressor.appendPiece(*batch, t)
	}
	for i := len(o.transfers) - 1; i >= 0; i-- {
		if o.transfers[i].finished() {
			o.endTransfer(i)
		}
	}
	return batch
}

// stopWriting drops what is queued and waits for the writer. The stream must have ended.
func (o *outbox) stopWriting() {
	o.mu.Lock()
	o.closed = true
	o.small, o.transfers, o.waiting, o.backlog = nil, nil, nil, nil
	o.mu.Unlock()
	o.writer.Wait()
}
