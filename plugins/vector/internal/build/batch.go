package build

import (
	"context"
	"maps"
	"slices"

	"github.com/nexusd/nexusd/plugins/vector/internal/endpoint"
	"github.com/nexusd/nexusd/sdk"
)

// maxStrikes is how often a text may fail for no stated cause, alone and while
// the endpoint works otherwise, before it counts as refused.
const maxStrikes = 5

type text struct{ digest, input string }

// nextBatch returns the first sections of the queue that have no stored vector.
func (b *Builder) nextBatch() (batch []text) {
	for _, c := range b.queue {
		for i, p := range c.Parts {
			t := text{p.Digest, c.inputs[i]}
			if b.store.has(t.digest) || slices.Contains(batch, t) {
				continue
			}
			batch = append(batch, t)
			if len(batch) == b.batchSize {
				return batch
			}
		}
	}
	return batch
}

// embedBatch makes at most one call for texts, and stores what it gets.
func (b *Builder) embedBatch(ctx context.Context) error {
	batch := b.nextBatch()
	maps.DeleteFunc(b.unsaved, func(digest string, _ []float32) bool {
		return !slices.ContainsFunc(batch, func(t text) bool { return t.digest == digest })
	})
	if len(b.unsaved) == 0 && len(batch) > 0 {
		if err := b.ask(ctx, batch); err != nil {
			return err
		}
	}
	if len(b.unsaved) == 0 {
		return nil
	}
	err := b.store.saveVectors(ctx, b.unsaved)
	if !lacksRoom(err) { // else they are kept, so as to be paid for once
		clear(b.unsaved)
	}
	return err
}

func (b *Builder) ask(ctx context.Context, batch []text) error {
	inputs := make([]string, len(batch))
	for i, t := range batch {
		inputs[i] = t.input
	}
	embedded, err := b.client.Documents(ctx, inputs)
	if err != nil {
		return b.narrow(ctx, batch, err)
	}
	for i, t := range batch {
		b.unsaved[t.digest] = embedded[i]
	}
	b.batchSize, b.strikes = min(b.batchSize+1, b.maxBatchSize), 0
	return nil
}

// narrow halves a batch that may have caused its own failure, down to the one text
// to blame, which is then left out. It returns the error to wait after, if any.
func (b *Builder) narrow(ctx context.Context, batch []text, failure error) error {
	refused, half := endpoint.Is(failure, endpoint.Refused), max(len(batch)/2, 1)
	if endpoint.Is(failure, endpoint.Late) {
		b.batchSize = half
	}
	if !refused && !endpoint.Is(failure, endpoint.Suspect) {
		return failure
	}
	// A wrong model's name gets the same answers as a bad text, but for every text.
	if _, err := b.client.Probe(ctx); err != nil {
		b.strikes = 0
		return err
	}
	b.batchSize = half
	if len(batch) == 1 {
		b.strikes++
		if refused || b.strikes == maxStrikes {
			sdk.Log(ctx).Warn("the endpoint refuses a section, which is left out", "source", b.source, "cause",
				failure.Error())
			b.unsaved[batch[0].digest], b.strikes = nil, 0
			return nil
		}
	}
	if refused {
		return nil
	}
	return failure
}
