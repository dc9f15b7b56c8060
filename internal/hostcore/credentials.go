package hostcore

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"strings"
	"unicode"

	"github.com/nexusd/nexusd/internal/fault"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

const (
	maxCredentials    = 10_000
	maxCredentialName = 200
)

type credential struct {
	ID   string `json:"id"`
	Kind string `json:"kind"`
	Name string `json:"name"`
	// UserID is whose it is, unless it is the plugin's Own.
	UserID    string `json:"user_id,omitempty"`
	Own       bool   `json:"own,omitempty"`
	Delegated bool   `json:"delegated,omitempty"`

	valid  context.Context
	revoke context.CancelFunc
}

func (s *State) describe(c *credential) *pb.Credential {
	return &pb.Credential{Id: c.ID, Kind: c.Kind, Name: c.Name, User: s.Broker.User(c.UserID)}
}

func hashOf(secret string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(secret))) }

var errNoCredential = fault.New(fault.NotFound, "There is no such credential.")

// ReloadCredentials takes in those that have been issued, and ends those that have been revoked.
func (s *State) ReloadCredentials() error {
	s.writing.Lock()
	defer s.writing.Unlock()
	gone := maps.Clone(s.credentials)
	err := s.KV.View(func(tx Tx) error {
		return tx.Scan(credentialPrefix, "", false, func(key string) (bool, error) {
			hash := strings.TrimPrefix(key, credentialPrefix)
			if delete(gone, hash); s.credentials[hash] != nil {
				return true, nil
			}
			c := &credential{}
			if err := getJSON(tx, key, c); err != nil {
				return false, err
			}
			if !c.Own {
				c.UserID = cmp.Or(c.UserID, protocol.FirstUser)
			}
			s.addCredential(hash, c)
			return true, nil
		})
	})
	if err != nil {
		return err
	}
	for hash := range gone {
		s.forgetCredential(hash)
	}
	return nil
}

func (s *State) addCredential(hash string, c *credential) {
	c.valid, c.revoke = context.WithCancel(context.Background())
	s.mu.Lock()
	defer s.mu.Unlock()
	s.credentials[hash] = c
}

// Authenticate returns the holder of one of the plugin's credentials, and a context that ends when it is revoked.
func (s *State) Authenticate(kind, secret string) (Caller, context.Context, error) {
	hash := hashOf(secret)
	s.mu.RLock()
	defer s.mu.RUnlock()
	c := s.credentials[hash]
	if c == nil || c.Kind != kind {
		return Caller{}, nil, errNoCredential
	}
	user := s.Broker.User(c.UserID)
	if !c.Own && (user == nil || user.GetDisabled()) {
		return Caller{}, nil, errNoCredential
	}
	return Caller{
		Kind: protocol.Credential, ID: c.ID, Name: c.Name, User: user, Delegated: c.Delegated, Issuer: s.Name,
		CredentialKind: kind,
	}, c.valid, nil
}

// credentialCall returns the call that a request belongs to. Only a person, or the plugin itself, may make a change.
func (s hostServer) credentialCall(request *pb.CredentialRequest, change bool) (*activeCall, error) {
	if !slices.Contains(s.in.GetCredentialKinds(), request.GetKind()) {
		return nil, fault.New(fault.Forbidden,
			"The plugin %s declares no credential of the kind %.64q.", s.in.GetName(), request.GetKind())
	}
	active, err := s.lookup(request.GetHandle())
	switch {
	case err != nil || !change || s.in.isSelf(active.Caller):
	case !active.IsPerson() || active.ReadOnly:
		return nil, fault.New(fault.Forbidden,
			"Only a person who may change the plugin's data can issue and revoke its credentials.")
	case active.Kind == protocol.Member && !s.in.knowsMembers():
		return nil, fault.New(fault.Forbidden, "Only an admin can issue and revoke the credentials of %s.", s.Name)
	}
	return active, err
}

// sees reports whether a caller may list and revoke a credential.
func (s hostServer) sees(caller Caller, c *credential) bool {
	return s.in.isSelf(caller) || !s.in.GetPerUser() && !s.Broker.Bounded(caller.User.GetId()) ||
		!c.Own && c.UserID == caller.User.GetId()
}

// hasRoomFor reports whether a user may have one more credential. It needs s.writing, without which nobody changes
// the map.
func (s *State) hasRoomFor(userID string) bool {
	held := int64(1)
	for _, c := range s.credentials {
		if c.UserID == userID {
			held++
		}
	}
	return s.withinShare(userID, held, int64(maxCredentials-len(s.credentials)-1))
}

func (s hostServer) CheckCredential(_ context.Context, request *pb.CredentialRequest) (*pb.Credential, error) {
	if _, err := s.credentialCall(request, false); err != nil {
		return nil, err
	}
	holder, _, err := s.Authenticate(request.GetKind(), request.GetSecret())
	if holder.User != nil && s.Broker.Bars(holder, s.in.Declaration) { // the plugin would take it for good
		return nil, errNoCredential
	}
	return &pb.Credential{Id: holder.ID, Kind: holder.CredentialKind, Name: holder.Name, User: holder.User}, err
}

func (s hostServer) IssueCredential(_ context.Context, request *pb.CredentialRequest) (_ *pb.Credential, err error) {
	defer s.shareCredentials(&err)
	by, err := s.credentialCall(request, true)
	if err != nil {
		return nil, err
	}
	name := request.GetName()
	if name == "" || len(name) > maxCredentialName || strings.ContainsFunc(name, unicode.IsControl) {
		return nil, fault.New(fault.InvalidArgument,
			"A credential needs a name of up to %d bytes, on one line.", maxCredentialName)
	}
	s.writing.Lock()
	defer s.writing.Unlock()
	if by.User != nil && s.Broker.User(by.User.GetId()) == nil { // under the lock, so that none outlasts its user
		return nil, errExpiredHandle
	}
	if !s.hasRoomFor(by.User.GetId()) {
		return nil, fault.New(fault.QuotaExceeded,
			"The plugin %s may have %d credentials, and a member their share. Revoke some.", s.Name, maxCredentials)
	}
	kind := request.GetKind()
	c := &credential{
		ID: kind + "_" + strings.ToLower(rand.Text()[:16]), Kind: kind, Name: name, UserID: by.User.GetId(),
		Own: by.User == nil, Delegated: by.Delegated,
	}
	issued := s.describe(c)
	issued.Secret = "nxp_" + strings.ToLower((rand.Text() + rand.Text())[:40])
	hash := hashOf(issued.GetSecret())
	save := func(tx Tx) error { return setJSON(tx, credentialPrefix+hash, c) }
	if err := s.Broker.Audit(by.Caller, "credential.issue", c.Name+" "+c.ID, save); err != nil {
		return nil, err
	}
	s.addCredential(hash, c)
	return issued, nil
}

func (s hostServer) RevokeCredential(_ context.Context, request *pb.CredentialRequest) (_ *pb.Credential, err error) {
	defer s.shareCredentials(&err)
	by, err := s.credentialCall(request, true)
	if err != nil {
		return nil, err
	}
	s.writing.Lock()
	defer s.writing.Unlock()
	for hash, c := range s.credentials {
		if c.ID != request.GetId() || c.Kind != request.GetKind() || !s.sees(by.Caller, c) {
			continue
		}
		remove := func(tx Tx) error { return tx.Delete(credentialPrefix + hash) }
		if err := s.Broker.Audit(by.Caller, "credential.revoke", c.Name+" "+c.ID, remove); err != nil {
			return nil, err
		}
		s.forgetCredential(hash)
		return s.describe(c), nil
	}
	return nil, errNoCredential
}

// forgetCredential needs s.writing.
func (s *State) forgetCredential(hash string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.credentials[hash].revoke()
	delete(s.credentials, hash)
}

func (s *State) deleteCredentialsOf(userID string) error {
	s.writing.Lock()
	defer s.writing.Unlock()
	var gone []string
	for hash, c := range s.credentials {
		if c.UserID == userID {
			gone = append(gone, hash)
		}
	}
	for hashes := range slices.Chunk(gone, protocol.MaxOperations) {
		if err := s.KV.Update(func(tx Tx) (err error) {
			for _, hash := range hashes {
				err = cmp.Or(err, tx.Delete(credentialPrefix+hash))
			}
			return err
		}); err != nil {
			return err
		}
		for _, hash := range hashes {
			s.forgetCredential(hash)
		}
	}
	return nil
}

func (s hostServer) ListCredentials(_ context.Context, request *pb.CredentialRequest) (*pb.CredentialList, error) {
	by, err := s.credentialCall(request, false)
	if err != nil {
		return nil, err
	}
	s.mu.RLock()
	defer s.mu.RUnlock()
	list := &pb.CredentialList{}
	for _, c := range s.credentials {
		if c.Kind == request.GetKind() && s.sees(by.Caller, c) {
			list.Credentials = append(list.Credentials, s.describe(c))
		}
	}
	slices.SortFunc(list.Credentials, func(a, b *pb.Credential) int {
		return cmp.Or(cmp.Compare(a.GetName(), b.GetName()), cmp.Compare(a.GetId(), b.GetId()))
	})
	return list, nil
}
