package pluginhost

import (
	"context"
	"errors"
	"fmt"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/hostcore"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
)

// Outdated names the enabled bundled plugins that will migrate data when they start, each as -NAME-FORMAT.
func Outdated(db store.Store, bundled []Bundled) (names string, err error) {
	for _, b := range bundled {
		var stored record
		err := db.View(context.Background(), func(tx store.Tx) (err error) {
			stored, err = store.GetJSON[record](tx, recordKeyPrefix+b.Manifest.GetName())
			return err
		})
		var name string
		if errors.Is(err, store.ErrNotFound) || err == nil && stored.Enabled {
			name, err = outdated(db, b.Manifest)
		}
		names += name
		if err != nil {
			return "", err
		}
	}
	return names, nil
}

func outdated(db store.Store, manifest *pb.Manifest) (string, error) {
	format, hasData, err := hostcore.StoredFormat(storageOf(db, manifest.GetName()))
	if err != nil || !hasData || format >= manifest.GetStorageFormat() {
		return "", err
	}
	return fmt.Sprintf("-%s-%d", manifest.GetName(), format), nil
}

// backUpFirst comes before a version that the owner installs or enables migrates data.
func (p *plugin) backUpFirst(v *version) error {
	name, err := outdated(p.host.opts.Store, v.Manifest)
	if err != nil || name == "" {
		return err
	}
	return p.host.opts.BackUp(name)
}

// HoldFiles keeps the programs and their records as they are, until release.
func (h *Host) HoldFiles(ctx context.Context) (release func(), err error) {
	select {
	case h.managing <- struct{}{}:
		return func() { <-h.managing }, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}
