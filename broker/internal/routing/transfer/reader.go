package transfer

import (
	"context"
	"io"

	"github.com/nexusd/nexusd/internal/wire"
)

// reader gives a range of a published file in order, and keeps several reads in flight.
type reader struct {
	*window
	ctx         context.Context
	file        grant
	offset, end int64  // what has not been asked for
	underWay    bool   // the caller has the head of the window
	unread      []byte // what Read has left of it
	total       int64  // of the chunks that have arrived
}

// openReader returns a reader that must be closed.
func (s *Service) openReader(ctx context.Context, file grant, start, end int64) (*reader, error) {
	w, err := s.openWindow(ctx, file, Down)
	return &reader{window: w, ctx: ctx, file: file, offset: start, end: end}, err
}

// next returns the next chunk, which is valid until the next call, or io.EOF. Any error is final.
func (r *reader) next() ([]byte, error) {
	if r.underWay && len(r.queue) > 0 {
		r.pop()
	}
	r.prefetch()
	if len(r.queue) == 0 {
		return nil, io.EOF
	}
	data, err := r.awaitHead(r.ctx)
	if err != nil {
		return nil, err
	}
	r.underWay = true
	r.total += int64(len(data))
	return data, nil
}

func (r *reader) prefetch() {
	for r.offset < r.end {
		c := r.push()
		if c == nil {
			return
		}
		read, underWay := r.file.at(r.offset), r.underWay
		r.offset = min(r.offset+int64(len(c.data))-r.offset%wire.MinChunk, r.end)
		c.data = c.data[:r.offset-read.Offset]
		r.start(c, len(c.data), func(ctx context.Context) error {
			return r.file.node.Link.ReadFile(ctx, read, c.data, underWay)
		})
	}
}

func (r *reader) Read(p []byte) (n int, err error) {
	if len(r.unread) == 0 {
		r.unread, err = r.next()
	}
	n = copy(p, r.unread)
	r.unread = r.unread[n:]
	return n, err
}
