package fleet

import (
	"crypto/sha256"
	"errors"
	"slices"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	manifestKeyPrefix = "manifest/"
	bindingsKeyPrefix = "bindings/"

	maxLabel   = 64
	maxWarning = 1_000
)

type hash = [sha256.Size]byte

// digest tells whether a node's manifest is the stored one, without a read of the store.
type digest struct {
	whole hash
	// servers has a hash of each one's name, and of all that keepUnlistedTools would keep of it.
	servers []serverDigest
}

type serverDigest struct{ name, kept hash }

// digestOf takes the servers that have not come up as they are in last.
func digestOf(manifest wire.Manifest, last digest) (d digest) {
	whole := sha256.New()
	for i, server := range manifest.Servers {
		whole.Write(mcp.Encode([]string{server.Status, server.Error, server.Warning}))
		server.Status, server.Error, server.Warning = "", "", ""
		next := serverDigest{sha256.Sum256([]byte(server.Name)), sha256.Sum256(mcp.Encode(server))}
		sameName := func(other serverDigest) bool { return other.name == next.name }
		if at := slices.IndexFunc(last.servers, sameName); at >= 0 && server.Tools == nil {
			next = last.servers[at]
		}
		if whole.Write(next.kept[:]); i < catalog.MaxServers {
			d.servers = append(d.servers, next)
		}
	}
	manifest.Servers = nil
	whole.Write(mcp.Encode(manifest))
	d.whole = hash(whole.Sum(nil))
	return d
}

// has reports whether the store needs nothing of a manifest that the node has sent.
func (o *Offer) has(manifest wire.Manifest) bool {
	return digestOf(manifest, o.stored).whole == o.stored.whole
}

func newOffer(manifest wire.Manifest, set *catalog.Set) *Offer {
	return &Offer{
		Version: catalog.Clip(manifest.Version, maxLabel), OS: catalog.Clip(manifest.OS, maxLabel),
		Arch: catalog.Clip(manifest.Arch, maxLabel), Warning: catalog.Clip(manifest.Warning, maxWarning), Set: set,
		stored: digestOf(manifest, digest{}),
	}
}

// keepUnlistedTools gives a server that has not come up all that it last
// said, so that a node's restart changes neither the list nor any tool's name.
func keepUnlistedTools(tx store.Tx, key string, manifest *wire.Manifest) error {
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
	manifest.Servers = slices.Clone(manifest.Servers) // the change may be tried again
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
