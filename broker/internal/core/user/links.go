package user

import (
	"cmp"
	"context"
	"net/http"
	"net/url"
	"slices"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/internal/fault"
)

const (
	// SetUpPath is the page that a set-up link or an invitation opens.
	SetUpPath = "/console/setup"
	// EntryPath is where an EntryLink leads.
	EntryPath = "/console/enter"

	maxLinks = 8 // of each user
)

// link lets whoever has it choose a user's password.
type link struct {
	Hash authn.Hash `json:"hash"`
	// User is the name that the page proposes.
	User string `json:"user,omitempty"`
	// Invitation is set if an admin made it, and not the broker's host.
	Invitation bool `json:"invitation,omitempty"`
	// InvitedBy is the id of the admin who made it, unless they did so on the broker's host.
	InvitedBy string    `json:"invited_by,omitempty"`
	Expires   time.Time `json:"expires"`
}

func (l link) expired() bool { return !time.Now().Before(l.Expires) }

func (r record) accepts(l link) bool {
	return !l.expired() && !r.Disabled && (!l.Invitation || r.invited())
}

// Link opens the set-up page, once.
type Link struct {
	// User is the name of the account.
	User      string    `json:"user,omitempty"`
	URL       string    `json:"url,omitempty"`
	ExpiresAt time.Time `json:"expires_at,omitzero"`
}

func (a *Accounts) addLink(r *record, l link, ttl time.Duration) Link {
	var secret string
	secret, l.Hash = authn.NewSecret("nxs_")
	l.Expires = now().Add(ttl)
	room := maxLinks + len(a.opts.Cluster.Members()) // each new broker shows a set-up link
	r.Links = append(r.Links[max(len(r.Links)-room+1, 0):], l)
	return Link{cmp.Or(l.User, r.Name), a.urlWith(SetUpPath, secret), l.Expires}
}

func (a *Accounts) urlWith(path, secret string) string {
	return a.opts.PublicURL + path + "?" + url.Values{"token": {secret}}.Encode()
}

// Reset is a request from the broker's host. Without a Password it yields a link on which to choose one.
type Reset struct {
	// User is the name that the account is to have. To Recover one of several users, it says which.
	User string `json:"user"`
	// Account is the id or the name of the user to Recover. Unlike User, it never renames.
	Account  string `json:"account,omitempty"`
	Password string `json:"password,omitempty"`
	// Recover replaces an account that exists: its password, its second factor and its sign-ins.
	Recover bool `json:"recover,omitempty"`
}

var errExists = fault.New(fault.Conflict, `This broker already has its owner. "nexusd admin recover" sets a new `+
	`password, and "nexusd user invite" adds a person.`)

// target returns the account that a reset is for, and its new name if it gets one.
func (a *Accounts) target(reset Reset) (r record, name string, err error) {
	first, admins := a.get(authz.FirstUser), a.where(record.administers)
	switch {
	case reset.Account != "" && (reset.User != "" || !reset.Recover):
		err = fault.New(fault.InvalidArgument, `"account" goes with "recover", and without "user".`)
	case !reset.Recover && first.ID == "":
		err = errExists
	case !reset.Recover:
		return first, reset.User, nil
	case reset.Account != "" || reset.User != "" && a.Len() > 1:
		r, err = a.find(cmp.Or(reset.Account, reset.User))
	case first.administers():
		return first, reset.User, nil
	case len(admins) == 1:
		return admins[0], reset.User, nil
	default:
		err = fault.New(fault.InvalidArgument, "This broker has several admins. Say whom to recover, with --user NAME.")
	}
	return r, "", err
}

// Reset sets a password, or returns a set-up link. Only the broker's host may ask for it.
func (a *Accounts) Reset(ctx context.Context, by *authn.Principal, reset Reset) (created Link, err error) {
	target, name, err := a.target(reset)
	if err == nil && name != "" && name != target.Name {
		name, err = a.checkName(target.ID, name)
	}
	if err != nil {
		return created, err
	}
	check := func(r *record) error {
		if r.Joined && !reset.Recover {
			return errExists
		} else if r.Disabled {
			return errDisabled(*r)
		}
		return nil
	}
	if reset.Password != "" {
		created.User = cmp.Or(name, target.Name)
		err = a.replace(ctx, by.AuditRecord("owner.init", ""), target.ID, name, reset.Password, check)
	} else {
		err = a.change(target.ID, new(by.AuditRecord("owner.link", target.Name)), func(r *record) error {
			created = a.addLink(r, link{User: name}, a.opts.LinkTTL)
			return check(r)
		})
	}
	if err != nil {
		return Link{}, err
	}
	return created, nil
}

// replace gives an account a new password and perhaps a new name, and ends the other ways into it.
func (a *Accounts) replace(
	ctx context.Context, audited audit.Record, id, name, password string, check func(*record) error,
) error {
	hash, err := a.hasher.hash(ctx, id, password)
	if err != nil {
		return err
	}
	return a.change(id, &audited, func(r *record) error {
		if err := check(r); err != nil {
			return err
		}
		if r.Joined {
			audited.Action = "owner.recover"
		} else if r.invited() {
			audited.Action = "user.join"
		}
		r.Name, r.Joined, r.Password = cmp.Or(name, r.Name), true, hash
		r.SecondFactor, r.LastStep, r.Codes, r.Links, r.SignIns = nil, 0, codeGuard{}, nil, nil
		r.recoverSSO()
		audited.Subject = r.Name
		return nil
	})
}

var errLink = fault.New(fault.Unauthorized, `This link is unknown, used or expired. For a new invitation, ask an `+
	`admin. On the broker's host, "nexusd admin recover --user NAME" makes a link for an account that exists.`)

// LinkInfo is what the set-up page shows.
type LinkInfo struct {
	// User has the name that the link proposes.
	authz.User
	Invitation bool
	// ChoosesName is set for the first set-up, and for a broker's only user. Anyone else keeps their name.
	ChoosesName bool
}

func (r record) link(secret string) (link, error) {
	at := slices.IndexFunc(r.Links, func(l link) bool { return l.Hash.Matches(secret) && r.accepts(l) })
	if at < 0 {
		return link{}, errLink
	}
	return r.Links[at], nil
}

// LinkInfo describes a link that still works.
func (a *Accounts) LinkInfo(secret string) (LinkInfo, error) {
	r := a.first(func(r record) bool {
		_, err := r.link(secret)
		return err == nil
	})
	l, err := r.link(secret)
	info := LinkInfo{r.User, l.Invitation, !r.invited() && (!r.Joined || a.Len() == 1)}
	if info.ChoosesName {
		info.Name = cmp.Or(l.User, r.Name)
	}
	return info, err
}

// SetUp sets the password, which uses up the link, and signs the browser in. name counts if the link ChoosesName.
func (a *Accounts) SetUp(w http.ResponseWriter, r *http.Request, secret, name, password string) error {
	info, err := a.LinkInfo(secret)
	if err != nil {
		return err
	}
	if !info.ChoosesName {
		name = ""
	} else if name != a.get(info.ID).Name {
		if name, err = a.checkName(info.ID, name); err != nil {
			return fault.At("user", err)
		}
	}
	audited := audit.Record{Who: "set-up link", User: cmp.Or(name, info.Name), UserID: info.ID, Action: "owner.init"}
	err = a.replace(r.Context(), audited, info.ID, name, password, func(stored *record) error {
		_, err := stored.link(secret)
		return err
	})
	if err != nil {
		return err
	}
	return a.Begin(w, r, info.ID)
}

// EntryLink returns a link that signs a browser in as the first user, without the password. It is kept in memory only,
// and replaces the last.
func (a *Accounts) EntryLink() string {
	secret, hash := authn.NewSecret("nxi_")
	a.entry.Store(&hash)
	return a.urlWith(EntryPath, secret)
}

// Enter signs a browser in, which uses up the EntryLink.
func (a *Accounts) Enter(w http.ResponseWriter, r *http.Request, secret string) error {
	hash := a.entry.Load()
	if hash == nil || !hash.Matches(secret) || !a.entry.CompareAndSwap(hash, nil) {
		return fault.New(fault.Unauthorized, "This link is unknown or used. Sign in with the password.")
	}
	return a.Begin(w, r, authz.FirstUser)
}
