package session

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/fair"
)

const (
	deletedKeyPrefix = "deleted/"
	// maxDeleted is the fair limit on deleted sessions that are listed one by one.
	maxDeleted = 4096
	// maxExempt bounds the sessions that a cutoff leaves open.
	maxExempt = 256
	// deletesPerWrite keeps a transaction within what a store takes.
	deletesPerWrite = 1024
)

// cutoff stands in for a credential's oldest deleted sessions. It ends all that began before it, unless they
// are exempt because they were in use. So no session comes back, and a forgotten one's client has to initialize again.
type cutoff struct {
	Before int64    `json:"before"`
	Exempt []string `json:"exempt,omitempty"`
}

// deletions are those of one credential.
type deletions struct {
	cutoff
	tags map[string]bool
}

// deletedSessions are stored, because a signed id would work again after a restart. Reading them touches no disk.
type deletedSessions struct {
	store   store.Store
	shareOf ShareOf
	limit   int64

	changing     sync.Mutex // held across a write
	mu           sync.RWMutex
	byCredential map[string]*deletions
}

func deletedKey(credential, tag string) string { return deletedKeyPrefix + credential + "/" + tag }

func (d *deletedSessions) load(tx store.Tx) error {
	return tx.ScanKeys(deletedKeyPrefix, "", store.Ascending, func(key string) (_ bool, err error) {
		credential, tag, isSession := strings.Cut(strings.TrimPrefix(key, deletedKeyPrefix), "/")
		if isSession {
			d.mark(credential, tag)
		} else {
			d.of(credential).cutoff, err = store.GetJSON[cutoff](tx, key)
		}
		return true, err
	})
}

func (d *deletedSessions) apply(tx store.Tx, keys []string) error {
	d.changing.Lock()
	defer d.changing.Unlock()
	for _, key := range keys { // a cutoff sorts before the deletions that it replaces
		stored, err := store.GetJSON[cutoff](tx, key)
		if err != nil && !errors.Is(err, store.ErrNotFound) {
			return err
		}
		credential, tag, isSession := strings.Cut(strings.TrimPrefix(key, deletedKeyPrefix), "/")
		d.mu.Lock()
		switch own := d.of(credential); {
		case !isSession:
			own.cutoff = stored
		case err == nil:
			own.tags[tag] = true
		default:
			delete(own.tags, tag)
		}
		if own := d.of(credential); own.Before == 0 && len(own.tags) == 0 {
			delete(d.byCredential, credential)
		}
		d.mu.Unlock()
	}
	return nil
}

// change runs a write that decides from memory, and returns once all brokers have it.
func (d *deletedSessions) change(write func() error) error {
	return d.store.Change(func() error {
		d.changing.Lock()
		defer d.changing.Unlock()
		return write()
	})
}

// of returns a credential's deletions. It needs changing and mu.
func (d *deletedSessions) of(credential string) *deletions {
	if d.byCredential[credential] == nil {
		d.byCredential[credential] = &deletions{tags: map[string]bool{}}
	}
	return d.byCredential[credential]
}

// mark needs changing.
func (d *deletedSessions) mark(credential, tag string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.of(credential).tags[tag] = true
}

func (d *deletedSessions) has(credential, tag string) bool {
	d.mu.RLock()
	defer d.mu.RUnlock()
	own := d.byCredential[credential]
	return own != nil && (own.tags[tag] || beganAt(tag) < own.Before && !slices.Contains(own.Exempt, tag))
}

// minStartTime keeps a new session past the cutoff, even if the clock has been set back.
func (d *deletedSessions) minStartTime(credential string) int64 {
	d.mu.RLock()
	defer d.mu.RUnlock()
	return cmp.Or(d.byCredential[credential], &deletions{}).Before
}

// add takes effect in this process even if it fails. inUse lists a credential's open sessions, the last used first.
func (d *deletedSessions) add(credential, tag string, inUse func(credential string) []string) error {
	err := d.change(func() error {
		d.mark(credential, tag)
		return d.store.Update(context.Background(), func(tx store.Tx) error {
			tx.Raise(store.Routine)
			return tx.Set(deletedKey(credential, tag), []byte("{}"))
		})
	})
	return errors.Join(err, d.trim(inUse))
}

// trim forgets the credentials that are gone, and keeps each share within its part of the limit.
func (d *deletedSessions) trim(inUse func(credential string) []string) (err error) {
	gone, toKeep := d.surplus()
	for _, credential := range gone {
		err = errors.Join(err, d.change(func() error { return d.forget(credential) }))
	}
	for credential, keep := range toKeep {
		open := inUse(credential) // not under the lock, since it asks the other brokers
		err = errors.Join(err, d.change(func() error { return d.advanceCutoff(credential, keep, open) }))
	}
	return err
}

// surplus returns the credentials that are gone, and how many deletions those may keep that have too many.
func (d *deletedSessions) surplus() (gone []string, toKeep map[string]int64) {
	d.changing.Lock()
	defer d.changing.Unlock()
	var usage fair.Usage
	byShare, toKeep := map[string][]string{}, map[string]int64{}
	for credential, own := range d.byCredential {
		if share, isGone := d.shareOf(credential); isGone {
			gone = append(gone, credential)
		} else {
			usage.Add(share, int64(len(own.tags)))
			byShare[share] = append(byShare[share], credential)
		}
	}
	held := func(credential string) int64 { return int64(len(d.byCredential[credential].tags)) }
	for share, excess := range usage.Excess(d.limit) {
		left := trimCount(usage.Held(share), excess)
		slices.SortFunc(byShare[share], func(a, b string) int { return cmp.Compare(held(b), held(a)) })
		for _, credential := range byShare[share] {
			if count := min(left, held(credential)); count > 0 {
				toKeep[credential] = held(credential) - count
				left -= count
			}
		}
	}
	return gone, toKeep
}

// forget drops all that is kept for a credential. It needs changing.
func (d *deletedSessions) forget(credential string) (err error) {
	keys := []string{deletedKeyPrefix + credential}
	for tag := range cmp.Or(d.byCredential[credential], &deletions{}).tags {
		keys = append(keys, deletedKey(credential, tag))
	}
	for batch := range slices.Chunk(keys, deletesPerWrite) {
		err = cmp.Or(err, d.store.Update(context.Background(), func(tx store.Tx) (err error) {
			for _, key := range batch {
				err = cmp.Or(err, tx.Delete(key))
			}
			return err
		}))
	}
	if errors.Is(err, store.ErrStale) {
		return err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.byCredential, credential)
	return err
}

// trimCount adds to an excess, so that the next trim is not due at once.
func trimCount(held, excess int64) int64 { return max(excess, held/4) }

// advanceCutoff replaces all but a credential's newest deletions by its cutoff. It needs changing.
func (d *deletedSessions) advanceCutoff(credential string, keep int64, inUse []string) error {
	own := cmp.Or(d.byCredential[credential], &deletions{})
	count := int64(len(own.tags)) - keep
	if count <= 0 { // another has trimmed them
		return nil
	}
	byStart := func(a, b string) int { return cmp.Compare(beganAt(a), beganAt(b)) }
	oldest := slices.SortedFunc(maps.Keys(own.tags), byStart)[:count]
	next := cutoff{Before: max(own.Before, beganAt(oldest[count-1])+1)}
	for _, tag := range slices.Concat(inUse, own.Exempt) {
		isOpen := beganAt(tag) < next.Before && !d.has(credential, tag)
		if isOpen && len(next.Exempt) < maxExempt && !slices.Contains(next.Exempt, tag) {
			next.Exempt = append(next.Exempt, tag)
		}
	}
	err := d.store.Update(context.Background(), func(tx store.Tx) error {
		err := store.SetJSON(tx, deletedKeyPrefix+credential, next)
		for _, tag := range oldest {
			err = cmp.Or(err, tx.Delete(deletedKey(credential, tag)))
		}
		return err
	})
	if errors.Is(err, store.ErrStale) {
		return err
	}
	// Memory stays bounded on a full disk too. What the disk still has only ends fewer sessions.
	d.mu.Lock()
	defer d.mu.Unlock()
	own.cutoff = next
	for _, tag := range oldest {
		delete(own.tags, tag)
	}
	return err
}
