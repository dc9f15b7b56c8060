package transfer

import (
	"context"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

// maxAttempts bounds a copy's tries that get no further than the one before.
const maxAttempts = 3

var errCommitUnknown = fault.New(fault.OutcomeUnknown,
	"The target was interrupted while it put the copy in place. Check whether it is there.")

// Copy joins a download link to an upload link.
type Copy struct {
	From, To string
	// Via is the tool that the audit records name.
	Via string
	// Progress is called with the bytes that the target has.
	Progress func(done, total int64)
	// Committing is called when all has arrived, before the target is changed.
	Committing func() error
}

// Copied is the outcome of a Copy.
type Copied struct {
	wire.Stored
	// Resumed is what the target already had from an earlier try.
	Resumed int64 `json:"resumed_bytes,omitempty"`
}

// Copy streams a file from one node to another. It is audited and limited as one download and one upload.
func (s *Service) Copy(ctx context.Context, c Copy) (Copied, error) {
	from, err := s.authorizeDownload(s.splitLink(c.From, downloadPrefix))
	if err != nil {
		return Copied{}, err
	}
	to, err := s.authorizeUpload(s.splitLink(c.To, uploadPrefix))
	if err != nil {
		return Copied{}, err
	}
	ctx, release := from.bind(ctx)
	defer release()
	ctx, release = to.bind(ctx)
	defer release()
	run := &copying{Copy: c, service: s, from: from, to: to}
	err = s.audited(from, Down, c.Via, &run.read, func() error {
		return s.audited(to, Up, c.Via, &run.written, func() error { return run.run(ctx) })
	})
	return run.result, err
}

// copying is a Copy that is under way.
type copying struct {
	Copy
	service       *Service
	from, to      grant
	read, written int64
	furthest      int64
	committing    bool
	result        Copied
}

// run goes on from what the target has if that has restarted. A lost link needs no new attempt.
func (c *copying) run(ctx context.Context) (err error) {
	for tries := 0; tries < maxAttempts; tries++ {
		before := c.furthest
		err = c.attempt(ctx)
		interrupted := fault.Is(err, fault.Unavailable) || fault.Is(err, fault.OutcomeUnknown)
		if ctx.Err() != nil || !interrupted {
			break
		}
		if c.furthest > before {
			tries = 0
		}
	}
	return err
}

func (c *copying) attempt(ctx context.Context) (err error) {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	target, err := c.service.openWriter(ctx, c.to, wire.Unknown, c.from.size)
	if err != nil && c.committing && ctx.Err() == nil {
		return errCommitUnknown
	}
	if err != nil {
		return err
	}
	defer func() {
		c.written += target.offset - target.first
		target.close(err)
	}()
	if c.written == 0 {
		c.result.Resumed = target.first
	}
	target.progress = func(stored int64) {
		if stored > c.furthest {
			c.furthest = stored
			c.Progress(stored, c.from.size)
		}
	}

	source, err := c.service.openReader(ctx, c.from, target.first, c.from.size)
	if err != nil {
		return err
	}
	err = target.send(ctx, fail, source)
	c.read += source.total
	source.close(err)
	if err == nil {
		err = c.Committing()
	}
	if err != nil {
		return err
	}
	c.committing = true
	stored, err := target.commit(ctx)
	if err == nil {
		c.result.Stored = *stored
	}
	return err
}
