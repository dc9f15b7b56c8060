package build

import (
	"context"
	"maps"
	"slices"

	"github.com/nexusd/nexusd/plugins/vector/internal/endpoint"
	"github.com/nexusd/nexusd/plugins/vector/internal/section"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/protocol"
	"github.com/nexusd/nexusd/sdk/vectors"
)

// One commit, and the queue before a page is added to it, hold about this much.
const (
	maxChanges  = protocol.MaxOperations - 1 // the generation is written too
	maxSections = 2048
)

const codeSourceSilent = "SOURCE_SILENT"

// change is an item that waits to be stored.
type change struct {
	record
	deleted bool
	inputs  []string // one for each of Parts
}

func changeOf(item vectors.Item) change {
	c := change{record: record{ID: item.ID, Sequence: item.Sequence}, deleted: item.Deleted}
	if item.Deleted {
		return c
	}
	for _, s := range section.Split(item.Title, item.Text) {
		input := s.Input()
		c.Parts = append(c.Parts, part{digest(item.ID, input), s.Offset})
		c.inputs = append(c.inputs, input)
	}
	return c
}

// commitSize counts the first changes that make up one commit, and reports whether it is full.
func commitSize(changes []change) (count int, full bool) {
	sections := 0
	for i, c := range changes {
		sections += len(c.Parts)
		if i+1 == maxChanges || sections >= maxSections {
			return i + 1, true
		}
	}
	return len(changes), false
}

// page reads the source's next changes.
func (b *Builder) page(ctx context.Context, after uint64) ([]vectors.Item, error) {
	var page vectors.Changes
	if err := sdk.Invoke(ctx, b.source, vectors.ChangesMethod, vectors.Cursor{After: after}, &page); err != nil {
		// Only the code: the source's sentence might quote an item.
		return nil, sdk.Errorf(codeSourceSilent,
			`The plugin %s does not give its changes (%s). Check that it is running.`, b.source, sdk.Code(err))
	}
	for _, item := range page.Items {
		if item.Sequence <= after {
			return nil, sdk.Errorf(codeSourceSilent, "The plugin %s gives its changes out of order.", b.source)
		}
		after = item.Sequence
	}
	b.total = page.Total
	return page.Items, nil
}

// fill reads on until the queue holds a whole batch to embed, or all that there is.
func (b *Builder) fill(ctx context.Context) error {
	for {
		if _, full := commitSize(b.queue); full || len(b.nextBatch()) == b.batchSize {
			return nil
		}
		after := b.store.generation.Cursor
		if len(b.queue) > 0 {
			after = b.queue[len(b.queue)-1].Sequence
		}
		items, err := b.page(ctx, after)
		if len(items) == 0 {
			return err
		}
		for _, item := range items {
			b.queue = append(b.queue, changeOf(item))
		}
	}
}

// applyDeletionsEarly applies deletions out of order. Otherwise they would wait behind the item that needs their space.
func (b *Builder) applyDeletionsEarly(ctx context.Context) error {
	for b.deletionsRead = max(b.deletionsRead, b.store.generation.Cursor); ; {
		items, err := b.page(ctx, b.deletionsRead)
		if len(items) == 0 {
			return err
		}
		var deleted []string
		for _, item := range items {
			if item.Deleted {
				deleted = append(deleted, item.ID)
			}
		}
		if err := b.store.remove(ctx, deleted); err != nil {
			return err
		}
		b.deletionsRead = items[len(items)-1].Sequence
	}
}

// maxFailures is how often a text may fail for no stated cause, alone and while
// the endpoint works otherwise, before it counts as refused.
const maxFailures = 5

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
	if len(batch) == 0 {
		return nil
	}
	if len(b.unsaved) == 0 {
		if err := b.ask(ctx, batch); err != nil || len(b.unsaved) == 0 {
			return err
		}
	}
	err := b.store.saveVectors(ctx, b.unsaved)
	if !isStorageFull(err) { // else they are kept, so as to be paid for once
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
		return b.shrinkBatch(ctx, batch, err)
	}
	for i, t := range batch {
		b.unsaved[t.digest] = embedded[i]
	}
	b.batchSize = min(b.batchSize+1, b.maxBatchSize)
	b.failures = 0
	return nil
}

// shrinkBatch halves a batch that may have caused its own failure, down to the one text to blame, which is then left
// out. It returns the error to wait after, if any.
func (b *Builder) shrinkBatch(ctx context.Context, batch []text, failure error) error {
	refused := endpoint.Is(failure, endpoint.Refused)
	half := max(len(batch)/2, 1)
	if endpoint.Is(failure, endpoint.Timeout) {
		b.batchSize = half
	}
	if !refused && !endpoint.Is(failure, endpoint.Suspect) {
		return failure
	}
	// A wrong model's name gets the same answers as a bad text, but for every text.
	if _, err := b.client.Probe(ctx); err != nil {
		b.failures = 0
		return err
	}
	b.batchSize = half
	if len(batch) == 1 {
		b.failures++
		if refused || b.failures == maxFailures {
			sdk.Log(ctx).Warn("the endpoint refuses a section, which is left out",
				"source", b.source, "cause", failure.Error())
			b.unsaved[batch[0].digest] = nil
			b.failures = 0
			return nil
		}
	}
	if refused {
		return nil
	}
	return failure
}
