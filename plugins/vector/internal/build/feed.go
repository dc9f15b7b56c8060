package build

import (
	"context"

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
		c.Parts, c.inputs = append(c.Parts, part{digest(item.ID, input), s.Offset}), append(c.inputs, input)
	}
	return c
}

// fitting counts the first changes that make up one commit, and reports whether it is full.
func fitting(changes []change) (count int, full bool) {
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
		if _, full := fitting(b.queue); full || len(b.nextBatch()) == b.batchSize {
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

// makeRoom applies deletions out of turn. Else they would wait behind the very
// item that needs their space.
func (b *Builder) makeRoom(ctx context.Context) error {
	for b.scouted = max(b.scouted, b.store.generation.Cursor); ; {
		items, err := b.page(ctx, b.scouted)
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
		b.scouted = items[len(items)-1].Sequence
	}
}
