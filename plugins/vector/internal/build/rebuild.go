package build

import (
	"context"

	"github.com/nexusd/nexusd/sdk"
)

// maxPrefix is the length of the longest ID.
const maxPrefix = 400

// RequestRebuild puts on record, as ctx's caller, that the items under prefix are
// to be embedded again. Whichever process runs next finds it there.
func (b *Builder) RequestRebuild(ctx context.Context, prefix string) error {
	if len(prefix) > maxPrefix {
		return sdk.Invalidf(
			"The prefix has %d bytes, and no ID has more than %d.", len(prefix), maxPrefix)
	}
	_, err := sdk.Apply(ctx, sdk.Put(layout(b.source).rebuilds()+digest(prefix), []byte(prefix)))
	return err
}

func (b *Builder) takeRebuilds(ctx context.Context) error {
	for request, err := range sdk.Scan(ctx, sdk.Range{Prefix: b.store.keys.rebuilds()}) {
		if err != nil {
			return err
		}
		b.startOver("A rebuild is starting.")
		if err := b.store.discard(ctx, string(request.Value)); err != nil {
			return err
		}
		// The same request, made again meanwhile, is met too: nothing has been embedded since.
		if err := b.store.apply(ctx, sdk.Delete(request.Key)); err != nil {
			return err
		}
	}
	return nil
}
