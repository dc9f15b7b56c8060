package authn

import (
	"context"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
)

// Likeness tells another broker who a principal is. That one could not look up a credential which a plugin has issued,
// or which has ended since.
type Likeness struct {
	Kind                 Kind
	ID, Name, MadeBy     string
	PrivateName          bool
	UserID, User, Shares string
}

// Likeness describes p.
func (p *Principal) Likeness() Likeness {
	l := Likeness{Kind: p.Kind, ID: p.ID, Name: p.Name, MadeBy: p.madeBy, PrivateName: p.PrivateName}
	if current := p.limits.Load(); current != nil && current.user != nil {
		l.UserID, l.User, l.Shares = current.user.ID, current.user.Name, current.share
	}
	return l
}

// Principal returns one that is named as the original is, in lists and audit records. It may do nothing.
func (l Likeness) Principal() *Principal {
	ended, end := context.WithCancel(context.Background())
	end()
	p := &Principal{Kind: l.Kind, ID: l.ID, Name: l.Name, PrivateName: l.PrivateName, madeBy: l.MadeBy, valid: ended}
	known := &limits{share: l.Shares}
	if l.UserID != "" {
		known.user = &authz.User{ID: l.UserID, Name: l.User}
	}
	p.limits.Store(known)
	return p
}
