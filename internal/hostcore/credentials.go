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

func (s *State) issue(by Caller, kind, name string) (*pb.Credential, error) {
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
	c := &credential{ID: kind + "_" + strings.ToLower(rand.Text()[:16]), Kind: kind, Name: name}
	issued := c.message()
	issued.Secret = "nxp_" + strings.ToLower((rand.Text() + rand.Text())[:40])
	hash := hashOf(issued.GetSecret())
	save := func(tx Tx) error { return setJSON(tx, credentialPrefix+hash, c) }
	if err := s.Broker.Audit(by, "credential.issue", c.Name+" "+c.ID, save); err != nil {
		return nil, err
	}
	s.addCredential(hash, c)
	return issued, nil
}

func (s *State) revoke(by Caller, kind, id string) (*pb.Credential, error) {
	s.writing.Lock()
	defer s.writing.Unlock()
	for hash, c := range s.credentials {
		if c.ID != id || c.Kind != kind {
			continue
		}
		remove := func(tx Tx) error { return tx.Delete(credentialPrefix + hash) }
		if err := s.Broker.Audit(by, "credential.revoke", c.Name+" "+c.ID, remove); err != nil {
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

func (s *State) listCredentials(kind string) *pb.CredentialList {
	s.mu.RLock()
	defer s.mu.RUnlock()
	list := &pb.CredentialList{}
	for _, c := range s.credentials {
		if c.Kind == kind {
			list.Credentials = append(list.Credentials, c.message())
		}
	}
	slices.SortFunc(list.Credentials, func(a, b *pb.Credential) int {
		return cmp.Or(cmp.Compare(a.GetName(), b.GetName()), cmp.Compare(a.GetId(), b.GetId()))
	})
	return list
}
