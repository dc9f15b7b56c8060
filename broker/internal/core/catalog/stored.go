package catalog

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
)

const (
	listingKeyPrefix  = "listing/"
	curationKeyPrefix = "curation/"
	// listingsPerWrite keeps a transaction within what a store takes.
	listingsPerWrite = 200
)

// KeyPrefixes are those of the Catalog's records.
func KeyPrefixes() []string { return []string{listingKeyPrefix, curationKeyPrefix} }

// Load reads what Save and Curate wrote. Mirror, Restore or Adopt must follow for each node.
func (c *Catalog) Load(tx store.Tx) error {
	all, unlock := c.lock()
	defer unlock()
	*all = *newListings(c.reserved)
	clear(c.personal)
	central := map[string]Curation{}
	defer c.central.Store(&central)
	return errors.Join(
		store.EachJSON(tx, listingKeyPrefix, func(_ string, listing *Listing) error {
			c.in(listing.Space).index(listing)
			return nil
		}),
		store.EachJSON(tx, curationKeyPrefix, func(key string, curation Curation) error {
			central[strings.TrimPrefix(key, curationKeyPrefix)] = curation
			return nil
		}),
	)
}

// Apply reads those of keys that are the Catalog's, which another broker has written. For the spaces that it returns,
// also with an error, Refresh must follow for each node.
func (c *Catalog) Apply(tx store.Tx, keys []string) (changedIn map[string]bool, err error) {
	_, unlock := c.lock()
	defer unlock()
	changedIn = map[string]bool{}
	for _, key := range keys {
		if name, is := strings.CutPrefix(key, curationKeyPrefix); is {
			curation, err := store.GetJSON[Curation](tx, key)
			if err != nil {
				return changedIn, err
			}
			c.setCentral(name, curation)
			changedIn[""] = true
		} else if digits, is := strings.CutPrefix(key, listingKeyPrefix); is {
			listing, err := store.GetJSON[*Listing](tx, key)
			if err != nil && !errors.Is(err, store.ErrNotFound) {
				return changedIn, err
			}
			id, _ := strconv.ParseUint(digits, 10, 64)
			if all := c.spaceOf(id); all != nil {
				all.remove(id)
				changedIn[all.space] = true
			}
			if listing != nil {
				c.in(listing.Space).index(listing)
			}
		}
	}
	return changedIn, nil
}

func (c *Catalog) spaceOf(id uint64) *listings {
	if c.shared.byID[id] != nil {
		return c.shared
	}
	for _, all := range c.personal {
		if all.byID[id] != nil {
			return all
		}
	}
	return nil
}

// Save writes the listings that have changed. It must come before the write of a Set's Bindings.
func (c *Catalog) Save(update store.Updater) error {
	shared, unlock := c.lock()
	defer unlock()
	err := shared.save(update)
	for _, all := range c.personal {
		if err == nil {
			err = all.save(update)
		}
	}
	c.dropEmptySpaces()
	return err
}

func (c *Catalog) dropEmptySpaces() {
	maps.DeleteFunc(c.personal, func(_ string, all *listings) bool {
		return len(all.byID)+len(all.bound)+len(all.unsaved) == 0
	})
}

// Revert takes back what Save has not written. No node may have a Set with such a listing.
func (c *Catalog) Revert() {
	shared, unlock := c.lock()
	defer unlock()
	shared.revert()
	for _, all := range c.personal {
		all.revert()
	}
	c.dropEmptySpaces()
}

func (all *listings) revert() {
	for id, stored := range all.unsaved {
		if all.remove(id); stored != nil {
			all.index(stored)
		}
	}
	clear(all.unsaved)
}

func (all *listings) save(update store.Updater) error {
	for ids := range slices.Chunk(slices.Sorted(maps.Keys(all.unsaved)), listingsPerWrite) {
		err := update(func(tx store.Tx) (err error) {
			tx.Raise(store.Routine)
			for _, id := range ids {
				err = cmp.Or(err, saveListing(tx, id, all.byID[id]))
			}
			return err
		})
		if err != nil {
			return err
		}
		for _, id := range ids {
			delete(all.unsaved, id)
		}
	}
	return nil
}

// saveListing deletes the record if listing is nil.
func saveListing(tx store.Tx, id uint64, listing *Listing) error {
	key := fmt.Sprintf("%s%012d", listingKeyPrefix, id)
	if listing == nil {
		return tx.Delete(key)
	}
	return store.SetJSON(tx, key, listing)
}
