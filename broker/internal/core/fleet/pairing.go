package fleet

import (
	"cmp"
	"errors"
	"maps"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/lazyregexp"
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
	deviceIDPattern = lazyregexp.New(`^[A-Za-z0-9][A-Za-z0-9._-]{7,127}$`)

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
	created, limit := pairingCode{expires, permissions, by.HolderFor(user.ID), !user.SharesNodes()}, maxOpenCodes
	if created.Personal {
		limit = maxPersonal
	}
	return code, expires, f.change(func() error {
		open := f.codesWhere(func(c pairingCode) bool { return c.space() == created.space() && !c.expired() })
		if len(open) >= limit {
			return fault.New(fault.RateLimited,
				"%d pairing codes are waiting to be used. Use some, or let them expire.", limit)
		}
		added := map[string]pairingCode{codeKeyPrefix + string(hash): created}
		return f.replaceCodes(f.codesWhere(pairingCode.expired), added, f.opts.Audit.Updater(record))
	})
}

func (c pairingCode) expired() bool { return time.Until(c.ExpiresAt) < 0 }

// codesWhere returns the keys of some codes.
func (f *Fleet) codesWhere(chosen func(pairingCode) bool) (keys []string) {
	f.mu.RLock()
	defer f.mu.RUnlock()
	for key, code := range f.codes {
		if chosen(code) {
			keys = append(keys, key)
		}
	}
	return keys
}

// replaceCodes needs f.writing.
func (f *Fleet) replaceCodes(gone []string, added map[string]pairingCode, update store.Updater) error {
	err := update(func(tx store.Tx) (err error) {
		for _, key := range gone {
			err = cmp.Or(err, tx.Delete(key))
		}
		for key, code := range added {
			err = cmp.Or(err, store.SetJSON(tx, key, code))
		}
		return err
	})
	if err == nil {
		f.cacheCodes(gone, added)
	}
	return err
}

func (f *Fleet) cacheCodes(gone []string, added map[string]pairingCode) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, key := range gone {
		delete(f.codes, key)
	}
	maps.Copy(f.codes, added)
}

func (f *Fleet) openCode(key string) (pairingCode, error) {
	f.mu.RLock()
	defer f.mu.RUnlock()
	if code, known := f.codes[key]; known && !code.expired() {
		return code, nil
	}
	return pairingCode{}, errBadCode
}

// Pair spends a code on a new node and returns its device token. A request that fails leaves the code unspent.
func (f *Fleet) Pair(request wire.PairRequest) (*Node, string, error) {
	code := strings.TrimSpace(request.Code)
	stored, err := newStoredNode(code, request)
	if err != nil {
		return nil, "", err
	}
	codeKey := codeKeyPrefix + string(authn.HashOf(code))
	// Checking the code first keeps requests without one from delaying the owner's changes.
	if _, err := f.openCode(codeKey); err != nil {
		return nil, "", err
	}
	var token string
	var node *Node
	token, stored.TokenHash = authn.NewSecret("nxd_")
	err = f.change(func() (err error) {
		node, err = f.pair(codeKey, *stored)
		return err
	})
	if err != nil {
		return nil, "", err
	}
	return node, token, nil
}

func (f *Fleet) pair(codeKey string, stored storedNode) (*Node, error) {
	code, err := f.openCode(codeKey)
	if err != nil {
		return nil, err
	}
	stored.Holder = code.Holder
	stored.UserID = cmp.Or(stored.UserID, authz.FirstUser)
	if stored.CallsBack() {
		stored.Permissions = code.Permissions
	}
	user, _ := f.opts.Users.User(stored.UserID)
	stored.Personal = code.Personal || !user.SharesNodes()
	switch {
	case !user.Acts() || f.opts.Users.MakerLeft(stored.Holder):
		return nil, errBadCode
	case f.hasDevice(stored.DeviceID):
		return nil, fault.New(fault.Conflict, "This device_id is already paired. Remove that node first.")
	case stored.Personal && f.countIn(stored.Space()) >= maxPersonal:
		return nil, fault.New(fault.Conflict,
			"A user can have %d nodes that are not shared. Remove one, or ask an admin to share one.", maxPersonal)
	}
	stored.Name = f.unusedName(stored.Record)
	record := audit.Record{
		Who: "pairing code", Action: "node.pair", Node: stored.Name, NodeID: stored.ID,
		User: user.Name, UserID: user.ID, Share: user.Share(),
		Subject: Change{Allow: stored.Permissions}.summary(),
	}
	err = f.opts.Audit.Commit(record, func(tx store.Tx) error {
		return errors.Join(tx.Delete(codeKey), stored.save(tx))
	})
	if err != nil {
		return nil, err
	}
	f.cacheCodes([]string{codeKey}, nil)
	return f.add(&stored), nil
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

func (f *Fleet) hasDevice(id string) bool {
	f.mu.RLock()
	defer f.mu.RUnlock()
	return f.byDevice[id] != nil
}
