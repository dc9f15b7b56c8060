// Package cluster lets several brokers work as one: it knows the members, gives out leases, and carries requests
// between them. A nil *Cluster is a single broker, which has no peers and gets every lease at once.
package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/platform/signal"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/postgres"
	"github.com/nexusd/nexusd/internal/group"
)

const (
	memberPrefix = store.TransientPrefix + "member/"
	headerKey    = store.TransientPrefix + "cluster"
	leaveTimeout = 3 * time.Second
)

// ErrRemoved is the cause of the Context of a broker that the others have gone on without.
var ErrRemoved = errors.New("this broker was out of touch for too long, and the others have gone on without it")

// ID names one run of one broker. IDs count up from 1 and are never used again, and a single broker has 0. An ID is
// also a fencing number: the database takes a broker's writes only while it is a member.
type ID int64

func (id ID) String() string { return strconv.FormatInt(int64(id), 10) }

// State is where a member is in its life.
type State string

// The states. A member that is Starting has not registered all its handlers.
const (
	Starting State = "starting"
	Ready    State = "ready"
	Draining State = "draining"
)

// Member is one broker.
type Member struct {
	ID        ID        `json:"id"`
	URL       string    `json:"peer_url"`
	Version   string    `json:"version"`
	State     State     `json:"state"`
	StartedAt time.Time `json:"started_at"`
}

// Options are a member's settings.
type Options struct {
	Store *postgres.Store
	// URL is where the others reach this broker. Listen defaults to its address.
	URL, Listen string
	Version     string
	// Silence is how long a member may miss its beats before the others remove it.
	Silence time.Duration
	// MaxLag is how long a member serves calls without the database. It defaults to postgres.OutageTimeout.
	MaxLag time.Duration
	// Format, Required and Advised are as in terms.
	Format            int
	Required, Advised map[string]string
	Log               zerolog.Logger
}

// Cluster is one broker's part in a cluster.
type Cluster struct {
	opts    Options
	self    Member
	epoch   string
	ctx     context.Context
	end     context.CancelCauseFunc
	workers group.Group
	changed signal.Signal
	touch   atomic.Pointer[touch]
	leaving sync.Once

	announcing
	leases
	serving

	mu    sync.Mutex
	peers map[ID]*peer
	state State
}

// Join makes the broker a member, which is Starting. Leave must follow.
func Join(opts Options) (_ *Cluster, err error) {
	c := &Cluster{opts: opts, peers: map[ID]*peer{}, state: Starting}
	c.self = Member{Version: opts.Version, State: Starting, StartedAt: time.Now().UTC().Truncate(time.Second)}
	c.ctx, c.end = context.WithCancelCause(opts.Log.WithContext(context.Background()))
	c.held = map[string]context.CancelFunc{}
	context.AfterFunc(c.ctx, opts.Store.Hurry)
	if err := c.listen(); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			c.Leave()
		}
	}()
	if err := c.register(); err != nil {
		return nil, err
	}
	if err := c.serve(); err != nil {
		return nil, err
	}
	if err := errors.Join(c.followMembers(), c.followLeases()); err != nil {
		return nil, err
	}
	opts.Store.AnnounceTo(c)
	c.workers.Go(c.keepUp)
	c.workers.Go(c.watchTouch)
	c.workers.Go(c.keepBeating)
	if err := c.checkAddress(); err != nil {
		return nil, err
	}
	return c, nil
}

func memberKey(id ID) string { return memberPrefix + id.String() }

// Leave ends the membership, and with it the broker's leases and its right to write.
func (c *Cluster) Leave() {
	if c != nil {
		c.leaving.Do(c.leave)
	}
}

func (c *Cluster) leave() {
	c.opts.Store.Hurry()
	c.stopServing()
	if c.ctx.Err() == nil && c.self.ID != 0 {
		ctx, cancel := context.WithTimeout(c.ctx, leaveTimeout)
		defer cancel()
		if err := c.remove(ctx, c.self.ID); err != nil {
			c.opts.Log.Warn().Err(err).Msg("cannot leave the cluster; the others will notice the silence")
		}
		c.Settle()
	}
	c.end(nil)
	c.workers.Wait()
}

// Self is this broker's ID.
func (c *Cluster) Self() ID {
	if c == nil {
		return 0
	}
	return c.self.ID
}

// Epoch is the same for all members that this database has had, and differs from that of any other. It is "" for a
// single broker.
func (c *Cluster) Epoch() string {
	if c == nil {
		return ""
	}
	return c.epoch
}

// Context ends when the broker has left, or with ErrRemoved.
func (c *Cluster) Context() context.Context {
	if c == nil {
		return context.Background()
	}
	return c.ctx
}

// SetState tells the others, and waits for them to know. From Draining on, the store no longer waits long for a
// database that is away.
func (c *Cluster) SetState(state State) {
	if c == nil {
		return
	}
	c.mu.Lock()
	c.state = state
	c.mu.Unlock()
	if state == Draining {
		c.opts.Store.Hurry()
	}
	self := record{c.self, c.ownTerms()}
	self.State = state
	ctx, cancel := context.WithTimeout(c.ctx, postgres.OutageTimeout)
	defer cancel()
	err := c.opts.Store.Update(ctx, func(tx store.Tx) error { return store.SetJSON(tx, memberKey(self.ID), self) })
	if err != nil && state == Ready { // the others would take it for starting for good
		c.end(fmt.Errorf("%w: %w", ErrRemoved, err))
	} else if err != nil && c.ctx.Err() == nil {
		c.opts.Log.Error().Err(err).Str("state", string(state)).Msg("cannot tell the other brokers")
	}
	c.changed.Broadcast()
	c.Settle()
	if state == Ready { // until now, a change may have been acknowledged without this broker
		_ = c.CatchUp(ctx) // the next poll tries again
	}
}

// Members lists all, this one too, the oldest first. A single broker has none.
func (c *Cluster) Members() []Member {
	if c == nil {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	members := []Member{c.self}
	members[0].State = c.state
	for _, p := range c.peers {
		members = append(members, p.member)
	}
	slices.SortFunc(members, func(a, b Member) int { return cmp.Compare(a.ID, b.ID) })
	return members
}

// Peers lists the other members that have started.
func (c *Cluster) Peers() []Member {
	return slices.DeleteFunc(c.Members(), func(m Member) bool { return m.ID == c.Self() || m.State == Starting })
}

// Has reports whether id is this broker's or another member's, as far as this broker has heard.
func (c *Cluster) Has(id ID) bool { return id == c.Self() || c != nil && c.peer(id) != nil }

// Changed returns a channel that the next change of Members closes. A single broker's never closes.
func (c *Cluster) Changed() <-chan struct{} {
	if c == nil {
		return nil
	}
	return c.changed.Next()
}

// CatchUp returns when every follower has all that was committed before the call. It is for a cache that must not miss
// what another broker has only just written.
func (c *Cluster) CatchUp(ctx context.Context) error {
	if c == nil {
		return nil
	}
	return c.opts.Store.CatchUp(ctx, 0)
}

// Lag is for how long the broker has not heard from the database. It is under half a second while all is well.
func (c *Cluster) Lag() time.Duration {
	if c == nil {
		return 0
	}
	return c.opts.Store.Lag()
}
