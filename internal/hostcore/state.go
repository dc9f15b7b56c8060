// Package hostcore is the host's side of the plugin contract, without the processes: what a plugin may do, and for
// whom. The broker and sdktest both build on it, so that they cannot disagree.
package hostcore

import (
	"context"
	"encoding/json"
	"errors"
	"sync"

	"github.com/nexusd/nexusd/internal/percaller"
	"github.com/nexusd/nexusd/internal/seal"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
)

// Caller is who a plugin is working for.
type Caller struct {
	Kind, ID, Name string
	// User is nil for a caller that acts for nobody. Delegated is set if someone else made its credential.
	User      *pb.User
	Delegated bool
	ReadOnly  bool
	// Barred is set if the host has decided that the caller does not reach this plugin.
	Barred bool
	// Permissions holds PLUGIN.NAME. An admin in person needs none.
	Permissions []string
	// Issuer and CredentialKind are set for the holder of a plugin's credential.
	Issuer, CredentialKind string
	// IsPrivate is set for Broker.Audit if the plugin is per-user.
	IsPrivate bool
	// UsesTool is set for Broker.CallTool. It holds a tool that calls other tools to the plugin's declaration.
	UsesTool func(name string) bool
	// Principal is the host's own notion of the caller.
	Principal any
}

// Broker is the rest of the broker. It holds each caller to its scope; a
// plugin's declaration has been checked by then. Its errors are *fault.Error.
type Broker interface {
	// User returns nil for a user who has been removed.
	User(id string) *pb.User
	Users() []*pb.User
	// Bounded reports whether a user is no admin, and so has only a share of each limit and only their own credentials.
	Bounded(userID string) bool
	// Bars reports whether a plugin is closed to the holder of a credential that it issued for a user.
	Bars(holder Caller, d *Declaration) bool
	Nodes(caller Caller) []*pb.Node
	CallTool(ctx context.Context, caller Caller, tool string, arguments []byte) ([]byte, error)
	RequestNode(ctx context.Context, caller Caller, request *pb.NodeRequest) ([]byte, error)
	Invoke(ctx context.Context, caller Caller, plugin, method string, input []byte) ([]byte, error)
	// Audit writes a record, in one transaction with change to the plugin's KV unless that is nil.
	Audit(caller Caller, action, subject string, change func(Tx) error) error
	// Publish gives an event its id and time, and passes it on without waiting.
	Publish(event *pb.Event)
	// PublishedTypes lists the types of event of all installed plugins.
	PublishedTypes() []*pb.EventType
}

// KV is one plugin's part of a transactional store.
type KV interface {
	View(func(Tx) error) error
	Update(func(Tx) error) error
}

// Updater is KV.Update, or a function that adds the host's own writes to the same transaction.
type Updater func(change func(Tx) error) error

// Tx is a transaction of a KV.
type Tx interface {
	// Get returns nil for a missing key. No stored value is empty.
	Get(key string) ([]byte, error)
	// Prefetch says that Get will be asked for these keys, which a KV may then read together.
	Prefetch(keys []string)
	Set(key string, value []byte) error
	Delete(key string) error
	// Scan visits the keys with prefix in order, past after unless that is empty.
	Scan(prefix, after string, reverse bool, visit func(key string) (more bool, err error)) error
}

// The keys of a KV.
const (
	headerKey        = "state"
	settingsKey      = "settings"
	lastEventKey     = "last-event"
	dataPrefix       = "data/"
	eventPrefix      = "event/"
	undoPrefix       = "undo/"
	userPrefix       = "user/" // and then ID/KEY, for all users but the first
	userUndoPrefix   = "user-undo/"
	credentialPrefix = "credential/" //nolint:gosec // the start of a key, not a credential
)

// StateOptions are a State's parts.
type StateOptions struct {
	Name   string
	KV     KV
	Broker Broker
	// Key is 32 secret bytes, for this plugin alone.
	Key   []byte
	Quota int64
	// Self is the principal of the plugin's background work.
	Self                Caller
	CacheDir, PublicURL string
	// OwnCA is a self-signed broker's, as PEM.
	OwnCA string
	// Shared is nil unless other brokers use the KV too.
	Shared Sharing
}

// State is what a plugin keeps across its processes and versions: its storage, settings, credentials and events.
type State struct {
	StateOptions
	sealer  seal.Sealer
	inbox   inbox
	changes changeCounts

	// migrating keeps an undoing from bringing back what RemoveUser has deleted.
	migrating sync.Mutex

	writers percaller.Semaphore
	writing sync.Mutex // one change at a time, so that none conflicts

	mu          sync.RWMutex
	credentials map[string]*credential // by hash
}

// OpenState also undoes a migration that a crash cut short. A shared State leaves that to TakeOver, since another
// broker may be running it.
func OpenState(opts StateOptions) (*State, error) {
	s := &State{StateOptions: opts, sealer: seal.New(opts.Key), credentials: map[string]*credential{}}
	s.inbox.ready, s.inbox.counts = make(chan struct{}, 1), map[string]int{}
	if s.Shared != nil {
		return s, s.ReloadCredentials()
	}
	_, err := s.loadEvents()
	return s, errors.Join(err, s.recoverMigration(), s.ReloadCredentials())
}

// getJSON leaves into as it is if the key is missing.
func getJSON(tx Tx, key string, into any) error {
	data, err := tx.Get(key)
	if err != nil || data == nil {
		return err
	}
	return json.Unmarshal(data, into)
}

func setJSON(tx Tx, key string, value any) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return tx.Set(key, data)
}

// deleteEach calls each for every key with prefix and deletes the key, in transactions of a size that any store takes.
func deleteEach(kv KV, prefix string, each func(tx Tx, key string) error) error {
	const keysAtOnce = 64
	for after := ""; ; {
		var keys []string
		err := kv.Update(func(tx Tx) error {
			keys = nil
			err := tx.Scan(prefix, after, false, func(key string) (bool, error) {
				keys = append(keys, key)
				return len(keys) < keysAtOnce, nil
			})
			for _, key := range keys {
				err = errors.Join(err, each(tx, key), tx.Delete(key))
			}
			return err
		})
		if err != nil || len(keys) < keysAtOnce {
			return err
		}
		after = keys[len(keys)-1]
	}
}

func doNothing(Tx, string) error { return nil }

// Purge deletes all that a plugin has stored. No State may be in use on kv.
func Purge(kv KV) error { return deleteEach(kv, "", doNothing) }
