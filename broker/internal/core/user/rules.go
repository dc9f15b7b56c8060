package user

import (
	"cmp"
	"strings"
	"unicode"

	"golang.org/x/text/unicode/norm"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/lazyregexp"
	"github.com/nexusd/nexusd/sdk/textutil"
)

// MaxUsers includes those who are invited or disabled.
const MaxUsers = 500

// checkRules judges a record that is about to be stored, and trims its name. It needs a.changing.
func (a *Accounts) checkRules(next *record) (err error) {
	before := a.get(next.ID)
	if before.ID == "" && a.Len() >= MaxUsers {
		return fault.New(fault.Conflict, "A broker has at most %d users. Remove one first.", MaxUsers)
	}
	if before.ID == "" || next.Name != before.Name {
		if next.Name, err = a.checkName(next.ID, next.Name); err != nil {
			return err
		}
	}
	return cmp.Or(next.Role.Check(), a.keepAnAdmin(before, *next))
}

func (r record) administers() bool { return r.inForce().IsAdmin() }

// keepAnAdmin takes the zero record for a user who is removed. It needs a.changing.
func (a *Accounts) keepAnAdmin(before, next record) error {
	if before.administers() && !next.administers() && len(a.where(record.administers)) == 1 {
		return fault.New(fault.Conflict,
			"%q is the last admin, and cannot be removed, disabled or given another role. "+
				"First make another user an admin. One who is only invited does not count.", before.Name)
	}
	return nil
}

var notPlain = lazyregexp.New(`[^\pL\p{Nd}._-]+`)

// plainName is the same for names that look the same.
func plainName(name string) string {
	return notPlain.ReplaceAllString(strings.ToLower(norm.NFKC.String(name)), "-")
}

// checkName returns the name, trimmed, if the user with this id may take it.
func (a *Accounts) checkName(id, name string) (string, error) {
	name, err := authn.CleanName(name, signInIDPrefix)
	if err != nil {
		return "", err
	}
	wanted, handle := plainName(name), textutil.Handle(name)
	random, hasPrefix := strings.CutPrefix(wanted, authn.UserIDPrefix)
	other := a.first(func(r record) bool {
		return r.ID != id &&
			(strings.EqualFold(r.Name, name) || plainName(r.Name) == wanted || textutil.Handle(r.Name) == handle)
	})
	switch {
	case !strings.ContainsFunc(name, func(r rune) bool { return unicode.IsLetter(r) || unicode.IsDigit(r) }):
		err = fault.New(fault.InvalidArgument, "A user's name must have a letter or a digit.")
	case wanted == authz.FirstUser || hasPrefix && len(random) == len(authn.NewID("")):
		err = fault.New(fault.InvalidArgument, "The name %q looks like an id; choose another.", name)
	case other.ID != "":
		err = fault.New(fault.Conflict, "A user is already named %q. Choose a name that differs in more than "+
			"letter case or punctuation.", other.Name)
	}
	return name, fault.At("name", err)
}
