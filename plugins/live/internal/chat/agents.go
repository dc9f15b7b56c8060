package chat

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/page"
	"github.com/nexusd/nexusd/sdk/textutil"
)

const maxAgents = 1000

// A name becomes a file's name and a word in shell commands.
var agentName = textutil.NewRegexp(`^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$`)

// Member is one who sends messages.
type Member struct {
	ID   string `json:"id"`
	Name string `json:"name"`
}

const owner = "owner"

// Owner is the person whose chat it is, and a member of each of its threads.
func Owner() Member { return Member{owner, owner} }

// Agent is an agent as others see it.
type Agent struct {
	Member
	Presence  Presence  `json:"presence"`
	CreatedAt time.Time `json:"created_at,omitzero"`
	// SeenAt is unknown again after a restart.
	SeenAt time.Time `json:"seen_at,omitzero"`
}

// Enrolment is an agent with its key, which is shown only this once.
type Enrolment struct {
	Agent
	Key string `json:"key"`
}

type agentRecord struct {
	Member
	// KeyID names the one credential that counts, so a key changes in a single write.
	KeyID     string    `json:"key_id"`
	CreatedAt time.Time `json:"created_at"`
}

func (s *Service) describe(ctx context.Context, record agentRecord) Agent {
	presence, seen := s.home(ctx).presence.presenceOf(record.ID)
	return Agent{record.Member, presence, record.CreatedAt, seen}
}

// findAgent takes a name, in any letter case, or an id.
func findAgent(ctx context.Context, nameOrID string) (agentRecord, error) {
	missing := sdk.Errorf(sdk.NotFound, "There is no agent %.64q.", nameOrID)
	nameOrID = strings.TrimSpace(nameOrID)
	if !agentName.MatchString(nameOrID) {
		return agentRecord{}, missing
	}
	record, version, err := sdk.GetJSON[agentRecord](ctx, agentKey(nameOrID))
	if err != nil || version != 0 {
		return record, err
	}
	if strings.HasPrefix(nameOrID, "agent_") {
		for record, err := range scan[agentRecord](ctx, agentPrefix) {
			if err != nil || record.ID == nameOrID {
				return record, err
			}
		}
	}
	return agentRecord{}, missing
}

// findAgents names each one once.
func findAgents(ctx context.Context, names []string) (members []Member, err error) {
	for _, name := range names {
		record, err := findAgent(ctx, name)
		if err != nil {
			return nil, err
		}
		if !slices.Contains(members, record.Member) {
			members = append(members, record.Member)
		}
	}
	return members, nil
}

var errNoAgent = sdk.Errorf(sdk.Forbidden, "This is not the key of an agent. Ask the owner for a new connect prompt.")

// Caller returns the agent whose key made the call. Any call is a sign of life.
func (s *Service) Caller(ctx context.Context) (Member, error) {
	caller := sdk.CallerOf(ctx)
	record, _, err := sdk.GetJSON[agentRecord](ctx, agentKey(caller.Name))
	if err != nil || caller.CredentialKind != keyKind || caller.ID != record.KeyID {
		return Member{}, cmp.Or(err, errNoAgent)
	}
	s.home(ctx).presence.touch(record.ID)
	return record.Member, nil
}

// Agents lists them by name.
func (s *Service) Agents(ctx context.Context) ([]Agent, error) {
	records, err := loadAll[agentRecord](ctx, agentPrefix)
	agents := []Agent{}
	for _, record := range records {
		agents = append(agents, s.describe(ctx, record))
	}
	return agents, err
}

// Agent returns one, by name or id.
func (s *Service) Agent(ctx context.Context, nameOrID string) (Agent, error) {
	record, err := findAgent(ctx, nameOrID)
	return s.describe(ctx, record), err
}

// CreateAgent makes an agent and its key.
func (s *Service) CreateAgent(ctx context.Context, name string) (Enrolment, error) {
	name = strings.TrimSpace(name)
	if !agentName.MatchString(name) || strings.EqualFold(name, owner) {
		return Enrolment{}, page.At("agent",
			sdk.Invalidf(`An agent's name has up to 64 letters, digits, '_', '.' and '-', `+
				`starts with a letter or digit, and is not "owner". Try one like claude-laptop.`))
	}
	return s.enrol(ctx, func(c *change) (agentRecord, error) {
		record, version, errAgent := sdk.GetJSON[agentRecord](ctx, agentKey(name))
		_, group, errGroup := sdk.GetJSON[threadRecord](ctx, threadKey(groupID(name)))
		switch {
		case errAgent != nil || errGroup != nil:
			return record, cmp.Or(errAgent, errGroup)
		case group != 0:
			return record, page.At("agent",
				sdk.Errorf(sdk.Conflict, "A group has the name %q already. Choose another.", name))
		case version != 0:
			return record, page.At("agent", sdk.Errorf(sdk.Conflict,
				`There is an agent named %s already. "nexusd agent rekey %[1]s" gives it a new key and prompt.`,
				record.Name))
		case c.Agents >= maxAgents:
			return record, sdk.Errorf(sdk.QuotaExceeded,
				"There are %d agents, which is the limit. Revoke one first.", maxAgents)
		}
		c.Agents++
		record = agentRecord{Member: Member{newID("agent"), name}, CreatedAt: s.now().UTC()}
		c.put(mailboxKey(record.ID), mailbox{})
		return record, nil
	})
}

// Rekey ends an agent's key and makes another. Its threads, its waiting messages and its grants stay.
func (s *Service) Rekey(ctx context.Context, nameOrID string) (Enrolment, error) {
	return s.enrol(ctx, func(*change) (agentRecord, error) { return findAgent(ctx, nameOrID) })
}

// enrol gives a new key to the agent that find returns, and revokes whichever key is then left over.
func (s *Service) enrol(ctx context.Context, find func(*change) (agentRecord, error)) (Enrolment, error) {
	var record agentRecord
	var key sdk.Credential
	var earlier string
	err := s.transact(ctx, func(c *change) (err error) {
		if record, err = find(c); err == nil && key.ID == "" {
			key, err = sdk.IssueCredential(ctx, keyKind, record.Name)
		}
		earlier, record.KeyID = record.KeyID, key.ID
		c.put(agentKey(record.Name), record)
		return err
	})
	if err != nil {
		_ = revokeKey(ctx, key.ID) // nobody has seen it, and it opens nothing
		return Enrolment{}, err
	}
	s.home(ctx).presence.forget(record.ID) // whoever was heard from had the earlier key
	return Enrolment{s.describe(ctx, record), key.Secret}, revokeKey(ctx, earlier)
}

func revokeKey(ctx context.Context, id string) error {
	if id == "" {
		return nil
	}
	if err := sdk.RevokeCredential(ctx, keyKind, id); sdk.Code(err) != sdk.NotFound {
		return err
	}
	return nil
}

// Revoke ends an agent, with its open requests. The owner keeps its threads; a
// later agent of the same name gets neither those nor its grants.
func (s *Service) Revoke(ctx context.Context, nameOrID string) (Agent, error) {
	var record agentRecord
	err := s.transact(ctx, func(c *change) (err error) {
		if record, err = findAgent(ctx, nameOrID); err != nil {
			return err
		}
		c.Agents--
		c.remove(agentKey(record.Name))
		c.remove(mailboxKey(record.ID))
		return revokeKey(ctx, record.KeyID)
	})
	if err == nil {
		s.home(ctx).presence.forget(record.ID)
		s.home(ctx).limiters.Delete(record.ID)
	}
	return Agent{Member: record.Member, Presence: Revoked, CreatedAt: record.CreatedAt}, err
}

// remaining leaves out the members that were revoked.
func remaining(ctx context.Context, members []Member) (left []Member, err error) {
	var keys []string
	for _, member := range members {
		keys = append(keys, agentKey(member.Name))
	}
	for record, err := range sdk.DecodeJSON[agentRecord](sdk.GetMany(ctx, keys...)) {
		if err != nil {
			return nil, err
		}
		if slices.Contains(members, record.Member) {
			left = append(left, record.Member)
		}
	}
	return left, nil
}

func namesOf(members []Member) []string {
	names := []string{}
	for _, member := range members {
		names = append(names, member.Name)
	}
	return names
}
