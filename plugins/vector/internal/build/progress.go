package build

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/vectors"
	"github.com/nexusd/nexusd/sdk/wakeup"
)

const (
	maxRefusedShown = 20
	reasonWorking   = "Changes are being embedded."
	reasonStopped   = "The vector plugin is restarting."
)

// Progress is a source's status, and what only the owner is told.
type Progress struct {
	vectors.Status
	// Stalled is set while waiting is of no use: the source is stopped, or storage is full.
	Stalled bool `json:"stalled,omitempty"`
	// Refused counts the items with a section that the endpoint would not take. Items leaves them out.
	Refused    int      `json:"refused"`
	RefusedIDs []string `json:"refused_ids,omitempty"`
}

func (p Progress) building(reason string) Progress {
	p.State, p.Reason = vectors.Building, reason
	return p
}

// progressState is where Run publishes its progress, and where others ask it to check the source. They cannot check
// themselves, because only background work may read the changes.
type progressState struct {
	wake wakeup.Signal

	mu       sync.Mutex
	progress Progress
	idle     bool
	checked  chan struct{} // closed when the next check to begin has been posted
}

func (s *progressState) beginCheck() chan<- struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	checked := s.checked
	s.checked = make(chan struct{})
	return checked
}

func (s *progressState) announce(reason string) {
	progress, _, _ := s.read()
	s.post(progress.building(reason), false)
}

func (s *progressState) post(progress Progress, idle bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.progress, s.idle = progress, idle
}

func (s *progressState) read() (progress Progress, idle bool, checked wakeup.Signal) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.progress, s.idle, s.checked
}

// Check has an idle builder look at its source now. The function that it returns
// waits for that, so Ready means that no change from before the Check is left.
func (b *Builder) Check(ctx context.Context) func(timeout time.Duration) Progress {
	_, idle, checked := b.state.read()
	if idle {
		b.state.wake.Notify()
	}
	return func(timeout time.Duration) Progress {
		if idle {
			checked.WaitFor(ctx, timeout)
		}
		select {
		case <-checked:
			return b.progress(true)
		default:
			return b.progress(false)
		}
	}
}

// progress is what Run last posted, with what calls to the endpoint have shown since.
func (b *Builder) progress(checked bool) Progress {
	progress, _, _ := b.state.read()
	if progress.State == vectors.Ready && !checked {
		progress = progress.building("The plugin " + b.source + " has yet to say whether anything has changed.")
	}
	progress.Model = b.client.Model
	if err := b.client.Outage(); err != nil {
		progress.State = vectors.Unavailable
		progress.Reason = err.Error()
	} else if b.client.Outdates(progress.Dimension) {
		progress = progress.building(sdk.Message(errDimensionChanged))
	}
	if b.keepingOld.Load() {
		progress.Reason += " The vectors of the earlier settings are kept until these work."
	}
	return progress
}

func (b *Builder) counts() Progress {
	refused := slices.Sorted(maps.Keys(b.store.refused))
	status := vectors.Status{
		State: vectors.Ready, Dimension: b.store.generation.Dimension, UpdatedAt: b.store.generation.UpdatedAt,
		Items: min(len(b.store.records)-len(refused), b.total), Total: b.total,
	}
	return Progress{Status: status, Refused: len(refused), RefusedIDs: refused[:min(len(refused), maxRefusedShown)]}
}

// report posts how a step ended, and logs a failure unless it is the last one again.
func (b *Builder) report(ctx context.Context, idle bool, err error) {
	if ctx.Err() != nil {
		b.state.announce(reasonStopped)
		return
	}
	progress := b.counts()
	reason := ""
	if err != nil {
		reason = sdk.Message(err)
		progress = progress.building(reason)
		progress.Stalled = sdk.Code(err) == codeSourceSilent || isStorageFull(err)
	} else if !idle {
		progress = progress.building(reasonWorking)
	}
	if reason != "" && reason != b.logged {
		sdk.Log(ctx).Warn("embedding is held up, and will be tried again", "source", b.source, "cause", reason)
	}
	b.logged = reason
	b.state.post(progress, idle)
}
