package fleet

import (
	"context"
	"crypto/sha256"
	"errors"
	"slices"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const maxLabel = 64

// Announce applies what a node says of itself, and keeps it for when the node is offline.
func (n *Node) Announce(manifest wire.Manifest) error {
	n.writeMu.Lock()
	defer n.writeMu.Unlock()
	if n.stored.Load().removed {
		return nil
	}
	db := n.fleet.opts.Store
	key := manifestKeyPrefix + n.ID
	err := db.View(context.Background(), func(tx store.Tx) error { return keepUnlistedTools(tx, key, manifest) })
	if err != nil {
		return err
	}
	encoded := mcp.Encode(manifest)
	hash := sha256.Sum256(encoded)
	if hash == n.manifestHash {
		return nil
	}
	earlier := n.Offer().Rejected
	n.setOffer(manifest, hash)
	n.fleet.bumpRevision()
	for _, tool := range n.Offer().Rejected {
		if !tool.Central && !slices.Contains(earlier, tool) {
			n.fleet.opts.Log.Warn().Str("node", n.Record().Name).Str("server", tool.Server).Str("tool", tool.Tool).
				Str("reason", tool.Reason).Msg("tool set aside")
		}
	}
	err = db.Update(context.Background(), func(tx store.Tx) error { return tx.Set(key, encoded) })
	if err != nil {
		n.manifestHash = [sha256.Size]byte{} // so that the next link tries again
	}
	return err
}

// keepUnlistedTools gives a server that has not come up all that it last
// said, so that a node's restart changes neither the list nor any tool's name.
func keepUnlistedTools(tx store.Tx, key string, manifest wire.Manifest) error {
	if !slices.ContainsFunc(manifest.Servers, func(s wire.Server) bool { return s.Tools == nil }) {
		return nil
	}
	last, err := store.GetJSON[wire.Manifest](tx, key)
	if err != nil && !errors.Is(err, store.ErrNotFound) {
		return err
	}
	earlier := map[string]wire.Server{}
	for _, server := range last.Servers {
		earlier[server.Name] = server
	}
	budget := 2*wire.MaxManifest - len(mcp.Encode(manifest))
	for i, server := range manifest.Servers {
		if was, known := earlier[server.Name]; known && server.Tools == nil {
			budget -= len(mcp.Encode(was))
			if budget < 0 {
				break
			}
			was.Status, was.Error, was.Warning = server.Status, server.Error, server.Warning
			manifest.Servers[i] = was
		}
	}
	return nil
}

func (n *Node) setOffer(manifest wire.Manifest, hash [sha256.Size]byte) {
	n.manifestHash = hash
	n.offer.Store(&Offer{
		Version: catalog.Clip(manifest.Version, maxLabel), OS: catalog.Clip(manifest.OS, maxLabel),
		Arch: catalog.Clip(manifest.Arch, maxLabel), Set: n.fleet.opts.Catalog.Build(manifest.Servers),
	})
}
