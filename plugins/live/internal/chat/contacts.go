package chat

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/page"
)

// Contact is another person whom the owner has allowed or stopped.
type Contact struct {
	// Person is what follows the @ in their addresses.
	Person string `json:"person"`
	UserID string `json:"user_id"`
	// Stopped means that no message passes, in either direction. Otherwise they may write to the owner, and to Agents.
	Stopped bool `json:"stopped"`
	// AllAgents includes those made later.
	AllAgents bool     `json:"all_agents"`
	Agents    []string `json:"agents"`
}

// Contacts is who may write to the owner.
type Contacts struct {
	// Address is the owner's own.
	Address string    `json:"address"`
	People  []Contact `json:"people"`
}

// Allowance names the agents that a person may write to, besides the owner. It replaces any earlier one.
type Allowance struct {
	Agents    []string `json:"agents,omitempty"`
	AllAgents bool     `json:"all_agents,omitempty"`
}

// contactRecord is zero for a person whom the owner has neither allowed nor stopped.
type contactRecord struct {
	UserID    string   `json:"user_id"`
	Stopped   bool     `json:"stopped,omitempty"`
	AllAgents bool     `json:"all_agents,omitempty"`
	Agents    []Member `json:"agents,omitempty"`
}

func loadContact(ctx context.Context, user string) (contactRecord, error) {
	record, _, err := sdk.GetJSON[contactRecord](ctx, contactKey(user))
	return record, err
}

// opens reports whether the person and their agents may write into this copy of a shared thread.
func (r contactRecord) opens(t threadRecord) bool {
	allowed := r.UserID != "" && (t.host() == Owner() || r.AllAgents || slices.Contains(r.Agents, t.host()))
	return !r.Stopped && (allowed || t.Began)
}

func (r contactRecord) contact(ctx context.Context, people directory) (Contact, error) {
	agents, err := remaining(ctx, r.Agents)
	return Contact{people.handle(r.UserID), r.UserID, r.Stopped, r.AllAgents, namesOf(agents)}, err
}

// Alone reports whether the broker has no other user.
func (s *Service) Alone(ctx context.Context) (bool, error) {
	users, err := sdk.Users(ctx)
	return len(users) < 2, err
}

// Contacts lists the people whom the owner has allowed or stopped, by name.
func (s *Service) Contacts(ctx context.Context) (Contacts, error) {
	people, errPeople := loadDirectory(ctx)
	records, errRecords := loadAll[contactRecord](ctx, contactPrefix)
	if err := cmp.Or(errPeople, errRecords); err != nil {
		return Contacts{}, err
	}
	all := Contacts{self + "@" + people.handle(sdk.UserID(ctx)), []Contact{}}
	for _, record := range records {
		if _, known := people.users[record.UserID]; !known {
			continue
		}
		contact, err := record.contact(ctx, people)
		if err != nil {
			return Contacts{}, err
		}
		all.People = append(all.People, contact)
	}
	slices.SortFunc(all.People, func(a, b Contact) int { return cmp.Compare(a.Person, b.Person) })
	return all, nil
}

// Allow lets a person and their agents write to the owner, and to the agents that the allowance names.
func (s *Service) Allow(ctx context.Context, person string, a Allowance) (Contact, error) {
	if a.AllAgents && len(a.Agents) > 0 {
		return Contact{}, sdk.Invalidf("A person may write to all agents or to chosen ones. Say only one of the two.")
	}
	return s.setContact(ctx, person, "person.allow", func(record *contactRecord) (err error) {
		record.AllAgents = a.AllAgents
		record.Agents, err = findAgents(ctx, a.Agents)
		return err
	})
}

// Stop ends all messages between the owner's side and a person's. The threads stay.
func (s *Service) Stop(ctx context.Context, person string) (Contact, error) {
	return s.setContact(ctx, person, "person.stop", func(record *contactRecord) error {
		record.Stopped = true
		return nil
	})
}

func (s *Service) setContact(
	ctx context.Context, person, action string, fill func(*contactRecord) error,
) (Contact, error) {
	people, err := loadDirectory(ctx)
	person = strings.TrimSpace(person)
	record := contactRecord{UserID: cmp.Or(people.find(person), people.find(strings.TrimPrefix(person, self+"@")))}
	switch {
	case err != nil:
		return Contact{}, err
	case record.UserID == "":
		return Contact{}, page.At("person", sdk.Errorf(sdk.NotFound,
			"There is no person %.64q. Ask them for their address, which \"nexusd chat people\" shows.", person))
	case record.UserID == sdk.UserID(ctx):
		return Contact{}, page.At("person", sdk.Invalidf("That is you. Name another person."))
	}
	err = s.transact(ctx, func(c *change) error {
		if err := fill(&record); err != nil {
			return err
		}
		if record.Stopped {
			if err := c.endAnswers(ctx, record.UserID); err != nil {
				return err
			}
		}
		c.put(contactKey(record.UserID), record)
		return sdk.Audit(ctx, action, people.handle(record.UserID))
	})
	if err != nil {
		return Contact{}, err
	}
	return record.contact(ctx, people)
}

// endAnswers takes from a person the right to answer in the threads that the owner's side began, so that a later
// allowance opens only what it names. maxShared threads fit one change.
func (c *change) endAnswers(ctx context.Context, user string) error {
	for t, err := range scan[threadRecord](ctx, threadPrefix) {
		if err != nil {
			return err
		}
		if t.Began && t.otherUser() == user {
			t.Began = false
			c.put(threadKey(t.ID), t)
		}
	}
	return nil
}
