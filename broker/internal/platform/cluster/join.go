package cluster

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/clock"
)

// watchedBeats is how many beats a member must miss under a newcomer's eyes.
const watchedBeats = 3

type header struct {
	Epoch  string `json:"epoch"`
	LastID ID     `json:"last_id"`
}

// record is a member as the store has it. Every version must be able to read it, to know that it cannot join.
type record struct {
	Member
	terms
}

// terms are what members compare.
type terms struct {
	// Silence is how long this member may miss its beats before the others remove it.
	Silence time.Duration `json:"silence"`
	// Format is that of the data which the member writes.
	Format int `json:"format"`
	// Required and Advised are values by the names of their flags, and no secrets. A broker does not join members that
	// have another Required value, and warns of another Advised one.
	Required map[string]string `json:"required,omitempty"`
	Advised  map[string]string `json:"advised,omitempty"`
}

func (c *Cluster) ownTerms() terms {
	return terms{c.opts.Silence, c.opts.Format, c.opts.Required, c.opts.Advised}
}

// differing returns the flags that both have, with different values.
func differing(own, other map[string]string) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(own)), func(flag string) bool {
		value, known := other[flag]
		return !known || value == own[flag]
	})
}

// clash says why this broker cannot run beside a member.
func (c *Cluster) clash(m record) error {
	flags := differing(c.opts.Required, m.Required)
	switch {
	case m.URL == c.self.URL: // brokers on different machines may each have been given the same loopback address
		return fmt.Errorf("a running broker has the --peer-url %s; each needs an address of its own", m.URL)
	case m.Format != c.opts.Format:
		return fmt.Errorf("the broker at %s is nexusd %s, with data format %d, and this one has format %d; "+
			"stop all brokers, and then start them all with the newer nexusd",
			m.URL, m.Version, m.Format, c.opts.Format)
	case len(flags) > 0:
		return fmt.Errorf("%s is %s here, but %s on the broker at %s; give all brokers the same, "+
			"and to change it, stop them all first", flags[0], c.opts.Required[flags[0]], m.Required[flags[0]], m.URL)
	}
	return nil
}

// register adds this broker. If members clash with it, it watches them: one that beats keeps it out, and one that has
// died is removed.
func (c *Cluster) register() error {
	began := time.Now()
	var before map[int64]time.Duration
	for dead := map[ID]bool{}; ; {
		rivals, err := c.tryRegister(dead)
		if err != nil || len(rivals) == 0 {
			return err
		}
		silences, err := c.opts.Store.Beat(c.ctx, 0, slices.Collect(maps.Keys(rivals)))
		if err != nil {
			return err
		}
		pause := c.opts.Silence
		for id, m := range rivals {
			beat := m.Silence / beatsPerSilence
			switch silent := silences[id]; {
			case silent < before[id]:
				return c.clash(m)
			case m.URL == c.self.URL: // it has given up the address, so it is most likely this broker's last run
				dead[m.ID] = silent > watchedBeats*beat
			default: // after an outage of the database everyone looks silent
				dead[m.ID] = silent > m.Silence && time.Since(began) > watchedBeats*beat
			}
			pause = min(pause, beat/8)
		}
		before = silences
		clock.Sleep(c.ctx, pause)
	}
}

// tryRegister writes nothing if it returns rivals.
func (c *Cluster) tryRegister(dead map[ID]bool) (rivals map[int64]record, err error) {
	var h header
	var others []record
	self := record{c.self, c.ownTerms()}
	errRivals := errors.New("there are rivals")
	err = c.opts.Store.Update(c.ctx, func(tx store.Tx) (err error) {
		rivals, others = map[int64]record{}, nil
		// A newer broker may have migrated the data since the store was opened.
		if err := store.CheckFormat(tx, "the database"); err != nil {
			return err
		}
		if h, err = store.GetJSON[header](tx, headerKey); err != nil && !errors.Is(err, store.ErrNotFound) {
			return err
		}
		err = store.EachJSON(tx, memberPrefix, func(key string, m record) error {
			switch {
			case dead[m.ID]:
				return tx.Delete(key)
			case c.clash(m) != nil:
				rivals[int64(m.ID)] = m
			default:
				others = append(others, m)
			}
			return nil
		})
		if err != nil || len(rivals) > 0 {
			return cmp.Or(err, errRivals)
		}
		h = header{cmp.Or(h.Epoch, rand.Text()), h.LastID + 1}
		self.ID = h.LastID
		return errors.Join(store.SetJSON(tx, headerKey, h), store.SetJSON(tx, memberKey(self.ID), self))
	})
	if errors.Is(err, errRivals) {
		return rivals, nil
	} else if err != nil {
		return nil, err
	}
	c.epoch, c.self.ID = h.Epoch, self.ID
	c.opts.Store.Fence(memberKey(self.ID))
	for _, m := range others {
		if flags := differing(c.opts.Advised, m.Advised); len(flags) > 0 {
			c.opts.Log.Warn().Str("peer_url", m.URL).Strs("flags", flags).
				Msg("another broker has other values for these flags, so clients get different answers from the two")
		}
	}
	return nil, nil
}

// checkAddress checks that the peer URL leads to this broker.
func (c *Cluster) checkAddress() error {
	conn, err := c.dial(c.ctx, c.ctx, c.self, protocolHTTP)
	if err != nil {
		return fmt.Errorf("--peer-url %s does not lead to this broker; each needs an address of its own: %w",
			c.self.URL, err)
	}
	_ = conn.Close() // never used
	return nil
}
