package pluginhost

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/hostcore"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
)

func (b brokerView) User(id string) *pb.User {
	user, _ := b.host.opts.Credentials.User(id)
	return describeUser(user)
}

func (b brokerView) Users() (users []*pb.User) {
	for _, user := range b.host.opts.Credentials.Users() {
		users = append(users, describeUser(user))
	}
	return users
}

func (b brokerView) Bounded(userID string) bool {
	user, _ := b.host.opts.Credentials.User(userID)
	return user.Share() != ""
}

func (b brokerView) Bars(holder hostcore.Caller, d *hostcore.Declaration) bool {
	user, _ := b.host.opts.Credentials.User(holder.User.GetId())
	actor := authz.Actor{User: user, Delegated: holder.Delegated}
	return actor.PluginAccess(d.GetName(), d.GetPerUser()) == authz.NoAccess
}

// RemoveUser deletes the private data and the issued credentials of a user whom authn no longer has, also in plugins
// that are not running or not installed. It can be cut short and repeated.
func (h *Host) RemoveUser(ctx context.Context, id string) error {
	return h.tell(ctx, "remove-user", order{Name: id})
}

func (h *Host) removeUser(ctx context.Context, o order) (any, error) {
	for id := o.Name; ; {
		deploying := false
		err := h.manage(ctx, func(context.Context) error {
			// A plugin that is being installed has its storage open, but cannot be found yet.
			if deploying = len(h.deploying) > 0; deploying {
				return nil
			}
			names, err := h.namesWithData()
			for _, name := range names {
				err = errors.Join(err, h.removeUserFrom(name, id))
			}
			return err
		})
		if !deploying {
			return nil, err
		}
		clock.Sleep(ctx, 100*time.Millisecond)
	}
}

func (h *Host) removeUserFrom(name, id string) error {
	if p, _ := h.find(name); p != nil {
		return p.state.RemoveUser(p.version.Load().Declaration, id)
	}
	state, err := hostcore.OpenState(hostcore.StateOptions{
		Name: name, KV: storageOf(h.opts.Store, name), Key: h.keyOf(name),
	})
	if err != nil {
		return err
	}
	return state.RemoveUser(nil, id)
}

// namesWithData lists the plugins that have stored anything, installed or not.
func (h *Host) namesWithData() (names []string, err error) {
	err = h.opts.Store.View(h.ctx, func(tx store.Tx) error {
		names = nil
		for after, found := "", true; found; {
			found = false
			if err := tx.ScanKeys(dataKeyPrefix, after, store.Order(false), func(key string) (bool, error) {
				name, _, _ := strings.Cut(strings.TrimPrefix(key, dataKeyPrefix), "/")
				names, found = append(names, name), true
				after = dataKeyPrefix + name + "/~" // past all of its keys, which start with a small letter
				return false, nil
			}); err != nil {
				return err
			}
		}
		return nil
	})
	return names, err
}
