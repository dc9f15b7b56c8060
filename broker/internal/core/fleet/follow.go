package fleet

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

func (f *Fleet) load(tx store.Tx) error {
	f.writing.Lock()
	defer f.unlock()
	if err := f.opts.Catalog.Load(tx); err != nil {
		return err
	}
	return errors.Join(
		store.EachJSON(tx, codeKeyPrefix, func(key string, code pairingCode) error {
			f.cacheCodes(nil, map[string]pairingCode{key: code})
			return nil
		}),
		store.EachJSON(tx, nodeKeyPrefix, func(_ string, stored storedNode) error {
			stored.UserID = cmp.Or(stored.UserID, authz.FirstUser)
			return f.add(&stored).applyOffer(tx)
		}),
	)
}

// apply takes over what other brokers have written.
func (f *Fleet) apply(tx store.Tx, keys []string) error {
	f.writing.Lock()
	defer f.unlock()
	defer clock.Wake(f.wake) // the writer may die before the tools that clash have given way
	f.heardFromOthers()
	spaces, err := f.opts.Catalog.Apply(tx, keys)
	if f.refresh(spaces); err != nil {
		return err
	}
	offers := map[string]bool{}
	for _, key := range keys {
		switch kind, id, _ := strings.Cut(key, "/"); kind + "/" {
		case codeKeyPrefix:
			err = f.applyCode(tx, key)
		case manifestKeyPrefix, bindingsKeyPrefix:
			offers[id] = true
		case nodeKeyPrefix:
			err = f.applyRecord(tx, id)
		}
		if err != nil {
			return err
		}
	}
	for id := range offers {
		if node := f.Node(id); node != nil {
			if err := node.applyOffer(tx); err != nil {
				return err
			}
		}
	}
	return nil
}

func (f *Fleet) applyCode(tx store.Tx, key string) error {
	code, err := store.GetJSON[pairingCode](tx, key)
	if errors.Is(err, store.ErrNotFound) {
		f.cacheCodes([]string{key}, nil)
		return nil
	} else if err == nil {
		f.cacheCodes(nil, map[string]pairingCode{key: code})
	}
	return err
}

func (f *Fleet) applyRecord(tx store.Tx, id string) (err error) {
	node := f.Node(id)
	stored, err := store.GetJSON[storedNode](tx, nodeKeyPrefix+id)
	stored.UserID = cmp.Or(stored.UserID, authz.FirstUser)
	switch gone := errors.Is(err, store.ErrNotFound); {
	case gone && node == nil:
		return nil
	case gone:
		stored = *node.stored.Load()
		stored.removed, stored.Enabled = true, false
	case err != nil:
		return err
	case node == nil:
		f.add(&stored)
		return nil
	}
	var moved *Offer
	if stored.Space() != node.Record().Space() {
		if moved, err = node.readOffer(tx, stored.Space()); err != nil {
			return err
		}
	}
	if was := *node.stored.Load(); was.takeReports(stored) {
		node.stored.Store(&was) // which is no reason to merge the lists of tools again
	} else {
		node.enforce(&stored, moved)
	}
	return nil
}

// takeReports copies what reports change, and says whether the two records are then the same.
func (s *storedNode) takeReports(next storedNode) bool {
	s.Expected, s.Reconfigured = next.Expected, next.Reconfigured
	next.Private = s.Private // each broker works that out
	return !next.removed && bytes.Equal(mcp.Encode(s), mcp.Encode(next))
}

func (n *Node) applyOffer(tx store.Tx) error {
	offer, err := n.readOffer(tx, n.Record().Space())
	if err == nil {
		n.setOffer(offer)
	}
	return err
}

// readManifest returns nil for what the store lacks. Format 1 has no bindings.
func (n *Node) readManifest(tx store.Tx) (manifest *wire.Manifest, bindings []byte, err error) {
	if manifest, err = store.GetJSON[*wire.Manifest](tx, manifestKeyPrefix+n.ID); err == nil {
		bindings, err = tx.Get(bindingsKeyPrefix + n.ID)
	}
	if errors.Is(err, store.ErrNotFound) {
		err = nil
	}
	return manifest, bindings, err
}

// readOffer returns the tools that the node last announced, as far as they have names.
func (n *Node) readOffer(tx store.Tx, space string) (*Offer, error) {
	tools := n.fleet.opts.Catalog
	manifest, bindings, err := n.readManifest(tx)
	if n.unnamed = manifest != nil; err != nil || bindings == nil {
		return &Offer{Set: tools.Empty(space)}, err
	}
	set, whole, err := tools.Mirror(space, manifest.Servers, bindings)
	if err != nil {
		return nil, fmt.Errorf("the node %s: %w", n.ID, err)
	}
	offer := newOffer(*manifest, set)
	if n.unnamed = !whole; n.unnamed {
		offer.stored = digest{} // so that its next link here names them
	}
	return offer, nil
}

// nameTheRest names the stored tools that have no listings: those of format 1, and those that other settings or a full
// disk left without.
func (f *Fleet) nameTheRest() error {
	nodes := slices.DeleteFunc(slices.Clone(f.Nodes()), func(n *Node) bool { return !n.unnamed })
	if len(nodes) == 0 {
		return nil
	}
	slices.SortStableFunc(nodes, func(a, b *Node) int { return a.Record().PairedAt.Compare(b.Record().PairedAt) })
	var named, adopted []update
	var servers [][]wire.Server
	err := f.opts.Store.View(context.Background(), func(tx store.Tx) error {
		for _, node := range nodes {
			manifest, bindings, err := node.readManifest(tx)
			switch {
			case err != nil:
				return err
			case manifest == nil: // another broker has just removed the node
				return store.ErrStale
			case bindings == nil:
				adopted = append(adopted, update{node: node, offer: newOffer(*manifest, nil)})
				servers = append(servers, manifest.Servers)
				continue
			}
			set, err := f.opts.Catalog.Restore(node.Record().Space(), manifest.Servers, bindings)
			if err != nil {
				return err
			}
			named = append(named, update{node: node, offer: newOffer(*manifest, set)})
		}
		return nil
	})
	for i, set := range f.opts.Catalog.Adopt(servers) {
		adopted[i].offer.Set = set
	}
	for batch := range slices.Chunk(append(named, adopted...), maxBatch) {
		if err != nil {
			f.abandon(batch)
		} else if err = f.commit(batch); err != nil && f.alone() { // the next start comes to the same names
			f.opts.Log.Error().Err(err).Msg("cannot save the names of tools")
			err = nil
		}
	}
	return err
}
