package chat

import (
	"context"
	"slices"

	"github.com/nexusd/nexusd/sdk"
)

// change is a transaction that is being built.
type change struct {
	head
	user    string
	version uint64 // of the head
	ops     map[string]sdk.Op
	// wake has the agents whose polls should look again.
	wake []string
	// notice, if set, tells the user of a message.
	notice *notice
	// other is the part that a message to another person makes in their storage.
	other *change
}

func beginChange(ctx context.Context) (*change, error) {
	before, version, err := sdk.GetJSON[head](ctx, headKey)
	return &change{head: before, user: sdk.UserID(ctx), version: version, ops: map[string]sdk.Op{}}, err
}

func (c *change) put(key string, value any) { c.ops[key] = sdk.PutJSON(key, value) }

func (c *change) remove(key string) { c.ops[key] = sdk.Delete(key) }

// operations returns those of all its parts, each on condition that its head is as it was.
func (c *change) operations() (ops []sdk.Op) {
	for part := c; part != nil; part = part.other {
		ops = append(ops, sdk.PutJSON(headKey, part.head).IfVersion(part.version).ForUser(part.user))
		for _, op := range part.ops {
			ops = append(ops, op.ForUser(part.user))
		}
	}
	return ops
}

// transact applies what build has gathered, and starts again if another process wrote first.
func (s *Service) transact(ctx context.Context, build func(*change) error) error {
	c, err := s.commit(ctx, build)
	if err != nil || len(c.ops) == 0 {
		return err
	}
	for part := c; part != nil; part = part.other {
		ctx := sdk.ForUser(ctx, part.user)
		s.announce(ctx, part.wake...)
		part.notice.publish(ctx)
		if s.overLimits(part.head) {
			s.homeOf(part.user).overLimits.Store(true)
			s.trimDue.Notify()
		}
	}
	return nil
}

// commit waits for its write even if the caller leaves, or the write could succeed without being announced.
//
// It takes another person's lock only once build has found that they allow the change, and then builds again.
func (s *Service) commit(ctx context.Context, build func(*change) error) (c *change, err error) {
	locked := []string{sdk.UserID(ctx)}
	unlock := s.lock(locked)
	defer func() { unlock() }()
	_, err = sdk.Update(context.WithoutCancel(ctx), func() (_ []sdk.Op, err error) {
		if c, err = beginChange(ctx); err != nil {
			return nil, err
		}
		if err := build(c); err != nil || len(c.ops) == 0 {
			return nil, err
		}
		if c.other != nil && !slices.Contains(locked, c.other.user) {
			unlock()
			locked = []string{c.user, c.other.user}
			unlock = s.lock(locked)
			return nil, sdk.ErrRetry
		}
		return c.operations(), nil
	})
	return c, err
}
