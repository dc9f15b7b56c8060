package chat

import (
	"cmp"
	"context"
	"strings"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/textutil"
)

// self stands for the person in an address, as in self@ada.
const self = "self"

// removedPrefix goes before the handle of a person who was removed, which then reaches nobody.
const removedPrefix = "removed:"

// isAddress reports whether text has the form agent@person. No agent's own name has.
func isAddress(text string) bool {
	agent, _, found := strings.Cut(text, "@")
	return found && agentName.MatchString(agent)
}

// directory has the broker's users.
type directory struct {
	users map[string]sdk.User
	// byHandle has the ids. That of a handle which two names share is empty, so that it reaches neither.
	byHandle map[string]string
}

func loadDirectory(ctx context.Context) (directory, error) {
	users, err := sdk.Users(ctx)
	d := directory{map[string]sdk.User{}, map[string]string{}}
	for _, user := range users {
		d.users[user.ID] = user
		handle := textutil.Handle(user.Name)
		if _, taken := d.byHandle[handle]; taken || handle == "" {
			d.byHandle[handle] = ""
		} else {
			d.byHandle[handle] = user.ID
		}
	}
	return d, err
}

// directoryFor loads the directory only if one of these threads is shared.
func directoryFor(ctx context.Context, threads ...threadRecord) (directory, error) {
	for _, t := range threads {
		if t.Kind == Shared {
			return loadDirectory(ctx)
		}
	}
	return directory{}, nil
}

// find takes a person's id, name or handle, and returns their id, or "".
func (d directory) find(person string) string {
	if strings.HasPrefix(strings.ToLower(person), removedPrefix) {
		return ""
	}
	return cmp.Or(d.users[person].ID, d.byHandle[textutil.Handle(person)])
}

// handle returns what reaches a user after the @: their name's handle, or else their id.
func (d directory) handle(user string) string {
	if handle := textutil.Handle(d.users[user].Name); d.find(handle) == user {
		return handle
	}
	return user
}

// hasChat reports whether a user can be written to. An auditor could not read it.
func (d directory) hasChat(id string) bool {
	user, known := d.users[id]
	return known && !user.Disabled && user.Role != sdk.Auditor
}

// otherPerson returns the handle of the other person in a shared thread.
func (d directory) otherPerson(t threadRecord) string {
	if _, known := d.users[t.otherUser()]; !known {
		return removedPrefix + t.Handle
	}
	return d.handle(t.otherUser())
}

// label turns a stored name in t into the one that is shown. A stored address has its person's id, which outlasts a
// change of name.
func (d directory) label(t threadRecord, stored string) string {
	if agent, _, found := strings.Cut(stored, "@"); found && t.Kind == Shared {
		return agent + "@" + d.otherPerson(t)
	}
	return stored
}

// asGuest returns a member of user's chat as another person's chat stores them.
func (m Member) asGuest(user string) Member {
	if m == Owner() {
		return Member{user, self + "@" + user}
	}
	return Member{m.ID, m.Name + "@" + user}
}

// atHome undoes asGuest. For a member of this chat, user is empty.
func (m Member) atHome() (member Member, user string) {
	name, user, _ := strings.Cut(m.Name, "@")
	if user != "" && m.ID == user {
		return Owner(), user
	}
	return Member{m.ID, name}, user
}

func (m Member) isGuest() bool { return strings.Contains(m.Name, "@") }

func (m Member) isPerson() bool {
	member, _ := m.atHome()
	return member == Owner()
}

// showGuest puts the other person's present address into a shared thread.
func (d directory) showGuest(t threadRecord, shown *Thread) {
	shown.Name, shown.Person = d.label(t, t.Name), d.otherPerson(t)
	guest := &shown.Members[len(shown.Members)-1]
	guest.Name = d.label(t, guest.Name)
	if _, known := d.users[t.otherUser()]; known {
		guest.Presence = Unknown
	}
	if t.Last != nil {
		shown.Last = &Preview{t.Last.ID, d.label(t, t.Last.From), t.Last.Text}
	}
}
