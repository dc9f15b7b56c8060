package hostcore

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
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

	valid  context.Context
	revoke context.CancelFunc
}

func (c *credential) message() *pb.Credential {
	return &pb.Credential{Id: c.ID, Kind: c.Kind, Name: c.Name}
}

func hashOf(secret string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(secret))) }

var errNoCredential = fault.New(fault.NotFound, "There is no such credential.")

func (s *State) loadCredentials() error {
	return s.KV.View(func(tx Tx) error {
		return tx.Scan(credentialPrefix, "", false, func(key string) (bool, error) {
			c := &credential{}
			err := getJSON(tx, key, c)
			s.addCredential(strings.TrimPrefix(key, credentialPrefix), c)
			return true, err
		})
	})
}

func (s *State) addCredential(hash string, c *credential) {
	c.valid, c.revoke = context.WithCancel(context.Background())
	s.mu.Lock()
	defer s.mu.Unlock()
	s.credentials[hash] = c
}

// Authenticate returns the holder of one of the plugin's credentials, and a
// context that ends when it is revoked.
func (s *State) Authenticate(kind, secret string) (Caller, context.Context, error) {
	hash := hashOf(secret)
	s.mu.RLock()
	defer s.mu.RUnlock()
	c := s.credentials[hash]
	if c == nil || c.Kind != kind {
		return Caller{}, nil, errNoCredential
	}
	return Caller{Kind: protocol.Credential, ID: c.ID, Name: c.Name, Issuer: s.Name, CredentialKind: kind}, c.valid, nil
}

// credentialCall returns the call that a request belongs to. Only the owner, or the plugin itself, may make a change.
func (s hostServer) credentialCall(request *pb.CredentialRequest, change bool) (*activeCall, error) {
	if !slices.Contains(s.in.GetCredentialKinds(), request.GetKind()) {
		return nil, fault.New(fault.Forbidden,
			"The plugin %s declares no credential of the kind %.64q.", s.in.GetName(), request.GetKind())
	}
	active, err := s.lookup(request.GetHandle())
	if err == nil && change && active.Kind != protocol.Owner && !s.in.isSelf(active.Caller) {
		return nil, fault.New(fault.Forbidden, "Only the owner can issue and revoke credentials.")
	}
	return active, err
}

func (s hostServer) CheckCredential(_ context.Context, request *pb.CredentialRequest) (*pb.Credential, error) {
	if _, err := s.credentialCall(request, false); err != nil {
		return nil, err
	}
	holder, _, err := s.Authenticate(request.GetKind(), request.GetSecret())
	return &pb.Credential{Id: holder.ID, Kind: holder.CredentialKind, Name: holder.Name}, err
}

func (s hostServer) IssueCredential(_ context.Context, request *pb.CredentialRequest) (*pb.Credential, error) {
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
	if len(s.credentials) >= maxCredentials { // only a holder of s.writing changes the map
		return nil, fault.New(fault.QuotaExceeded,
			"The plugin %s has %d credentials, which is the limit.", s.Name, maxCredentials)
	}
	kind := request.GetKind()
	c := &credential{ID: kind + "_" + strings.ToLower(rand.Text()[:16]), Kind: kind, Name: name}
	issued := c.message()
	issued.Secret = "nxp_" + strings.ToLower((rand.Text() + rand.Text())[:40])
	hash := hashOf(issued.GetSecret())
	save := func(tx Tx) error { return setJSON(tx, credentialPrefix+hash, c) }
	if err := s.Broker.Audit(by.Caller, "credential.issue", c.Name+" "+c.ID, save); err != nil {
		return nil, err
	}
	s.addCredential(hash, c)
	return issued, nil
}

func (s hostServer) RevokeCredential(_ context.Context, request *pb.CredentialRequest) (*pb.Credential, error) {
	by, err := s.credentialCall(request, true)
	if err != nil {
		return nil, err
	}
	s.writing.Lock()
	defer s.writing.Unlock()
	for hash, c := range s.credentials {
		if c.ID != request.GetId() || c.Kind != request.GetKind() {
			continue
		}
		remove := func(tx Tx) error { return tx.Delete(credentialPrefix + hash) }
		if err := s.Broker.Audit(by.Caller, "credential.revoke", c.Name+" "+c.ID, remove); err != nil {
			return nil, err
		}
		s.mu.Lock()
		delete(s.credentials, hash)
		s.mu.Unlock()
		c.revoke()
		return c.message(), nil
	}
	return nil, errNoCredential
}

func (s hostServer) ListCredentials(_ context.Context, request *pb.CredentialRequest) (*pb.CredentialList, error) {
	if _, err := s.credentialCall(request, false); err != nil {
		return nil, err
	}
	s.mu.RLock()
	defer s.mu.RUnlock()
	list := &pb.CredentialList{}
	for _, c := range s.credentials {
		if c.Kind == request.GetKind() {
			list.Credentials = append(list.Credentials, c.message())
		}
	}
	slices.SortFunc(list.Credentials, func(a, b *pb.Credential) int {
		return cmp.Or(cmp.Compare(a.GetName(), b.GetName()), cmp.Compare(a.GetId(), b.GetId()))
	})
	return list, nil
}
