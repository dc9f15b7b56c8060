package fleet

import (
	"cmp"
	"context"
	"errors"
	"regexp"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	codeKeyPrefix = "pairing/"
	maxOpenCodes  = 1_000
	// maxPersonal bounds each user's personal nodes, and their open codes for more.
	maxPersonal = 50
	// defaultKind is the kind of a node that does not say: AgentDock never does.
	defaultKind = "agentdock"
)

var (
	deviceIDPattern = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{7,127}$`)

	errBadCode = fault.New(fault.PairingCodeInvalid,
		`The pairing code is unknown, expired or already used. Get a new one with "nexusd pair".`)
)

type pairingCode struct {
	ExpiresAt   time.Time `json:"expires_at"`
	Permissions []string  `json:"permissions,omitempty"`
	authn.Holder
	Personal bool `json:"personal,omitempty"`
}

// space is as for a node.
func (c pairingCode) space() string { return Record{Holder: c.Holder, Personal: c.Personal}.Space() }

// NewPairingCode returns a code that pairs one node for a user. If that node calls back, it gets the permissions.
func (f *Fleet) NewPairingCode(
	by *authn.Principal, user authz.User, permissions []string,
) (code string, expires time.Time, err error) {
	if !user.Acts() {
		return "", expires, fault.At("user", fault.New(fault.InvalidArgument,
			"%s is disabled or an auditor, and so can pair no node.", user.Name))
	}
	code, hash := authn.NewSecret("pair_")
	expires = time.Now().Add(f.opts.PairingTTL).UTC().Truncate(time.Millisecond)
	record := by.AuditRecord("pairing.create", Change{Allow: permissions}.summary())
	if user.ID != record.UserID {
		record.Subject = strings.TrimSuffix("for "+user.Name+", "+record.Subject, ", ")
	}
	return code, expires, f.opts.Audit.Commit(record, func(tx store.Tx) error {
		created := pairingCode{expires, permissions, by.HolderFor(user.ID), !user.SharesNodes()}
		open, limit := 0, maxOpenCodes
		if created.Personal {
			limit = maxPersonal
		}
		err := store.EachJSON(tx, codeKeyPrefix, func(key string, other pairingCode) error {
			if time.Now().After(other.ExpiresAt) {
				return tx.Delete(key)
			}
			if other.space() == created.space() {
				open++
			}
			if open >= limit {
				return fault.New(fault.RateLimited,
					"%d pairing codes are waiting to be used. Use some, or let them expire.", open)
			}
			return nil
		})
		return errors.Join(err, store.SetJSON(tx, codeKeyPrefix+string(hash), created))
	})
}

// Pair spends a code on a new node and returns its device token. A request that fails leaves the code unspent.
func (f *Fleet) Pair(request wire.PairRequest) (*Node, string, error) {
	code := strings.TrimSpace(request.Code)
	stored, err := newStoredNode(code, request)
	if err != nil {
		return nil, "", err
	}
	codeKey := codeKeyPrefix + string(authn.HashOf(code))
	// Checking the code before locking keeps requests without one from delaying the owner's changes.
	err = f.opts.Store.View(context.Background(), func(tx store.Tx) error {
		open, err := loadCode(tx, codeKey)
		stored.Holder, stored.Personal = open.Holder, open.Personal
		stored.UserID = cmp.Or(stored.UserID, authz.FirstUser)
		if stored.CallsBack() {
			stored.Permissions = open.Permissions
		}
		return err
	})
	if err != nil {
		return nil, "", err
	}
	f.nameMu.Lock()
	defer f.nameMu.Unlock()
	user, _ := f.opts.Users.User(stored.UserID)
	stored.Personal = stored.Personal || !user.SharesNodes()
	switch {
	case !user.Acts() || f.opts.Users.MakerLeft(stored.Holder):
		return nil, "", errBadCode
	case f.hasDevice(request.DeviceID):
		return nil, "", fault.New(fault.Conflict, "This device_id is already paired. Remove that node first.")
	case stored.Personal && f.countIn(stored.Space()) >= maxPersonal:
		return nil, "", fault.New(fault.Conflict,
			"A user can have %d nodes that are not shared. Remove one, or ask an admin to share one.", maxPersonal)
	}
	var token string
	token, stored.TokenHash = authn.NewSecret("nxd_")
	stored.Name = f.unusedName(stored.Record)
	record := audit.Record{
		Who: "pairing code", Action: "node.pair", Node: stored.Name, NodeID: stored.ID,
		User: user.Name, UserID: user.ID, Share: user.Share(),
		Subject: Change{Allow: stored.Permissions}.summary(),
	}
	err = f.opts.Audit.Commit(record, func(tx store.Tx) error {
		if _, err := loadCode(tx, codeKey); err != nil {
			return err
		}
		return errors.Join(tx.Delete(codeKey), store.SetJSON(tx, nodeKeyPrefix+stored.ID, stored))
	})
	if err != nil {
		return nil, "", err
	}
	return f.add(stored), token, nil
}

func newStoredNode(code string, request wire.PairRequest) (*storedNode, error) {
	name, err := authn.CleanName(request.Name, nodeIDPrefix)
	switch {
	case code == "":
		return nil, fault.New(fault.InvalidArgument, `The request has no "code".`)
	case !deviceIDPattern.MatchString(request.DeviceID):
		return nil, fault.New(fault.InvalidArgument, `"device_id" must be 8 to 128 letters, digits, '.', '_' or '-'.`)
	case err != nil:
		return nil, err
	case request.Kind == "":
		request.Kind = defaultKind
	case request.Kind != wire.NodeKind:
		return nil, fault.New(fault.InvalidArgument, "This broker knows no node of the kind %.40q.", request.Kind)
	}
	return &storedNode{DeviceID: request.DeviceID, Record: Record{
		ID: authn.NewID(nodeIDPrefix), Name: name, Kind: request.Kind, Enabled: true,
		Tags: []string{}, PairedAt: time.Now().UTC().Truncate(time.Second),
	}}, nil
}

func loadCode(tx store.Tx, key string) (pairingCode, error) {
	code, err := store.GetJSON[pairingCode](tx, key)
	if errors.Is(err, store.ErrNotFound) || err == nil && time.Now().After(code.ExpiresAt) {
		return code, errBadCode
	}
	return code, err
}

func (f *Fleet) hasDevice(id string) bool {
	f.mu.RLock()
	defer f.mu.RUnlock()
	for _, node := range f.byID {
		if node.stored.Load().DeviceID == id {
			return true
		}
	}
	return false
}
