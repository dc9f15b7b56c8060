package notes

import (
	"context"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/sdk"
)

// forgetInterval is how long the decrypted titles of a disabled or removed user can stay in memory.
const forgetInterval = time.Minute

// vaults has a vault for each user. The host keeps their storage apart, and of keeps their memory apart.
type vaults struct {
	// first is the first user's, and the only one that identity_file applies to. Whoever holds that file could
	// otherwise open everyone's exports, or lock their notes.
	first   *vault
	others  sync.Map // of *vault, by user id
	started atomic.Bool
}

func newVaults() *vaults { return &vaults{first: newVault()} }

// of returns the vault of the user whose storage ctx has.
func (all *vaults) of(ctx context.Context) *vault {
	user := sdk.UserID(ctx)
	if user == sdk.FirstUser {
		return all.first
	}
	v, known := all.others.Load(user)
	if !known {
		v, _ = all.others.LoadOrStore(user, newVault())
	}
	return v.(*vault)
}

// own makes a handler of a vault's method, which then runs on the caller's vault.
func own[In, Out any](
	all *vaults, method func(*vault, context.Context, In) (Out, error),
) func(context.Context, In) (Out, error) {
	return func(ctx context.Context, in In) (Out, error) { return method(all.of(ctx), ctx, in) }
}

// configure refuses a file that cannot be used, except at the start: a plugin that
// did not start could not say what is wrong, nor be given a better setting.
func (all *vaults) configure(s settings) error {
	if s.IdentityFile != "" && all.started.Load() {
		if !filepath.IsAbs(s.IdentityFile) {
			return sdk.Invalidf("identity_file must be an absolute path on the broker's host.")
		}
		if _, err := readIdentityFile(s.IdentityFile); err != nil {
			return err
		}
	}
	all.first.identityFile.Store(&s.IdentityFile)
	all.first.keyChanged.Notify()
	return nil
}

func (all *vaults) run(ctx context.Context) error {
	var watching sync.WaitGroup
	defer watching.Wait()
	watching.Go(func() { all.first.watchKey(sdk.ForUser(ctx, sdk.FirstUser)) })
	for ticks := time.Tick(forgetInterval); ; {
		select {
		case <-ticks:
			if err := all.forgetAbsent(ctx); err != nil && ctx.Err() == nil {
				sdk.Log(ctx).Warn("cannot list the users", "error", err.Error())
			}
		case <-ctx.Done():
			return nil
		}
	}
}

// forgetAbsent drops the keys and titles of users who are disabled or removed.
func (all *vaults) forgetAbsent(ctx context.Context) error {
	users, err := sdk.Users(ctx)
	if err != nil {
		return err
	}
	absent := func(id any) bool {
		return !slices.ContainsFunc(users, func(user sdk.User) bool { return user.ID == id && !user.Disabled })
	}
	for id := range all.others.Range {
		if absent(id) {
			all.others.Delete(id)
		}
	}
	if absent(sdk.FirstUser) {
		all.first.cached.Store(nil)
	}
	return nil
}
