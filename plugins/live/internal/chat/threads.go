package chat

import (
	"bytes"
	"cmp"
	"context"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/page"
)

const (
	maxGroups      = 1000
	maxMembers     = 32
	maxLabel       = 128
	threadIDPrefix = "thread_"
)

// Kind says who is in a thread, beside the owner.
type Kind string

// The kinds of thread. Only a group has to be made; the others begin with a message.
const (
	// Direct has one agent.
	Direct Kind = "direct"
	// Pair is two agents' own.
	Pair Kind = "pair"
	// Group has the agents that the owner chose.
	Group Kind = "group"
	// Shared has the owner or one of their agents, and another person or one of theirs.
	Shared Kind = "shared"
)

// Thread is a conversation.
type Thread struct {
	ID   string `json:"id"`
	Kind Kind   `json:"kind"`
	// Name is the agent's, the two of a pair joined by "+", or the group's. A guest's name is their address.
	Name    string  `json:"name"`
	Members []Agent `json:"members"`
	// Person is the other one in a shared thread.
	Person string `json:"person,omitempty"`
	// Halted means that its agents cannot write until the owner has.
	Halted bool `json:"halted"`
	// Unread counts the others' messages that the owner has not marked as read.
	Unread   int       `json:"unread"`
	ActiveAt time.Time `json:"active_at"`
	Last     *Preview  `json:"last,omitempty"`
}

// Preview is the start of a message.
type Preview struct {
	ID   uint64 `json:"id"`
	From string `json:"from"`
	Text string `json:"text"`
}

type threadRecord struct {
	ID       string    `json:"id"`
	Kind     Kind      `json:"kind"`
	Name     string    `json:"name"`
	Members  []Member  `json:"members"`
	ActiveAt time.Time `json:"active_at"`
	Last     *Preview  `json:"last,omitempty"`
	// Streak counts what agents have sent each other since the owner spoke.
	Streak      int    `json:"streak"`
	Unread      int    `json:"unread"`
	ReadThrough uint64 `json:"read_through"`
	// Messages and Bytes are its share of the head's.
	Messages int   `json:"messages"`
	Bytes    int64 `json:"bytes"`
	// Began says that the owner's side began a shared thread, and so may be answered.
	Began bool `json:"began,omitempty"`
	// Handle is the other person's as of the last message, for when they are removed.
	Handle string `json:"handle,omitempty"`
}

// threadID follows from what makes a thread unique, so none needs an index.
func threadID(identity string) string { return threadIDPrefix + digest(identity)[:16] }

func groupID(name string) string { return threadID("group " + strings.ToLower(name)) }

func (t threadRecord) admits(member Member) bool {
	return member == Owner() || slices.Contains(t.Members, member)
}

// halted raises the cap in a large group, so that each member can answer the owner.
func (s *Service) halted(t threadRecord) bool {
	return t.Streak >= max(s.settings.Get().LoopCap, len(t.Members))
}

// show returns threads as the API has them, the latest activity first. A member who is not among agents was revoked.
func (s *Service) show(agents []Agent, people directory, records ...threadRecord) []Thread {
	byID := map[string]Agent{}
	for _, agent := range agents {
		byID[agent.ID] = agent
	}
	threads := []Thread{}
	for _, t := range records {
		var members []Agent
		for _, member := range t.Members {
			members = append(members, cmp.Or(byID[member.ID], Agent{Member: member, Presence: Revoked}))
		}
		shown := Thread{t.ID, t.Kind, t.Name, members, "", s.halted(t), t.Unread, t.ActiveAt, t.Last}
		if t.Kind == Shared {
			people.showGuest(t, &shown)
		}
		threads = append(threads, shown)
	}
	slices.SortStableFunc(threads, func(a, b Thread) int { return b.ActiveAt.Compare(a.ActiveAt) })
	return threads
}

// newThread is the thread of one agent or of two, before its first message.
func newThread(agents ...Member) threadRecord {
	slices.SortFunc(agents, func(a, b Member) int { return cmp.Compare(agentKey(a.Name), agentKey(b.Name)) })
	name := strings.Join(namesOf(agents), "+")
	if len(agents) == 1 {
		return threadRecord{ID: threadID(agents[0].ID), Kind: Direct, Name: name, Members: agents}
	}
	return threadRecord{ID: threadID(agents[0].ID + agents[1].ID), Kind: Pair, Name: name, Members: agents}
}

// threadOf returns the thread of one agent or of two, which need not have begun.
func threadOf(ctx context.Context, agents ...Member) (threadRecord, error) {
	fresh := newThread(agents...)
	stored, version, err := sdk.GetJSON[threadRecord](ctx, threadKey(fresh.ID))
	if version == 0 {
		return fresh, err
	}
	return stored, err
}

// findThread takes a thread's id or name. Others' threads do not exist for an agent.
func findThread(ctx context.Context, reader Member, idOrName string) (threadRecord, error) {
	t, err := anyThread(ctx, strings.TrimSpace(idOrName))
	if sdk.Code(err) == sdk.NotFound || err == nil && !t.admits(reader) {
		return threadRecord{}, sdk.Errorf(sdk.NotFound, "You have no thread with the id or name %.64q.", idOrName)
	}
	return t, err
}

func anyThread(ctx context.Context, idOrName string) (threadRecord, error) {
	if isLabel(idOrName) {
		if t, version, err := sdk.GetJSON[threadRecord](ctx, threadKey(idOrName)); err != nil || version != 0 {
			return t, err
		}
	}
	agents, notAgents := findAgents(ctx, strings.SplitN(idOrName, "+", 2))
	if notAgents == nil {
		return threadOf(ctx, agents...)
	}
	if sdk.Code(notAgents) == sdk.NotFound {
		if t, version, err := sdk.GetJSON[threadRecord](ctx, threadKey(groupID(idOrName))); err != nil || version != 0 {
			return t, err
		}
	}
	if sdk.Code(notAgents) == sdk.NotFound && strings.Contains(idOrName, "@") {
		if t, err := sharedByName(ctx, idOrName); err != nil || t.ID != "" {
			return t, err
		}
	}
	if strings.HasPrefix(idOrName, threadIDPrefix) { // an agent's own thread lasts as long as it does
		for agent, err := range scan[agentRecord](ctx, agentPrefix) {
			if t := newThread(agent.Member); err != nil || t.ID == idOrName {
				return t, err
			}
		}
	}
	return threadRecord{}, notAgents
}

// isLabel reports whether text can name a group or a vault entry, which also go into URLs.
func isLabel(text string) bool {
	return strings.Trim(text, "./") != "" && len(text) <= maxLabel && utf8.ValidString(text) &&
		!strings.ContainsFunc(text, unicode.IsControl)
}

func errLabel(what string) error {
	return page.At("name",
		sdk.Invalidf("The name of %s is one line of up to %d bytes, and more than dots and slashes.", what, maxLabel))
}

// Threads lists those that reader is in, the latest activity first.
func (s *Service) Threads(ctx context.Context, reader Member) ([]Thread, error) {
	agents, errAgents := s.Agents(ctx)
	records, errThreads := loadAll[threadRecord](ctx, threadPrefix)
	records = slices.DeleteFunc(records, func(t threadRecord) bool { return !t.admits(reader) })
	people, errPeople := directoryFor(ctx, records...)
	return s.show(agents, people, records...), cmp.Or(errAgents, errThreads, errPeople)
}

// Conversations is Threads for the owner, plus an empty thread for each agent that has none yet.
func (s *Service) Conversations(ctx context.Context) ([]Thread, error) {
	agents, errAgents := s.Agents(ctx)
	records, errThreads := loadAll[threadRecord](ctx, threadPrefix)
	started := map[string]bool{}
	for _, t := range records {
		started[t.ID] = true
	}
	for _, agent := range agents {
		if t := newThread(agent.Member); !started[t.ID] {
			t.ActiveAt = agent.CreatedAt
			records = append(records, t)
		}
	}
	people, errPeople := directoryFor(ctx, records...)
	return s.show(agents, people, records...), cmp.Or(errAgents, errThreads, errPeople)
}

// Thread returns one by id or name. That of an agent is found before its first message too.
func (s *Service) Thread(ctx context.Context, idOrName string) (Thread, error) {
	t, err := findThread(ctx, Owner(), idOrName)
	return s.shown(ctx, t, err)
}

func (s *Service) shown(ctx context.Context, t threadRecord, err error) (Thread, error) {
	if err != nil {
		return Thread{}, err
	}
	agents, errAgents := s.Agents(ctx)
	people, errPeople := directoryFor(ctx, t)
	return s.show(agents, people, t)[0], cmp.Or(errAgents, errPeople)
}

// CreateGroup makes a thread in which the owner and these agents all see each other.
func (s *Service) CreateGroup(ctx context.Context, name string, agents []string) (Thread, error) {
	name = strings.TrimSpace(name)
	if !isLabel(name) {
		return Thread{}, errLabel("a group")
	}
	t := threadRecord{ID: groupID(name), Kind: Group, Name: name, ActiveAt: s.now().UTC()}
	err := s.transact(ctx, func(c *change) (err error) {
		if t.Members, err = findAgents(ctx, agents); err != nil {
			return err
		}
		_, err = anyThread(ctx, name)
		switch {
		case len(t.Members) < 2 || len(t.Members) > maxMembers:
			return page.At("agent", sdk.Invalidf("A group has 2 to %d agents.", maxMembers))
		case err == nil:
			return page.At("name", sdk.Errorf(sdk.Conflict, "A group or an agent has the name %q already.", name))
		case sdk.Code(err) != sdk.NotFound:
			return err
		case c.Groups >= maxGroups:
			return sdk.Errorf(sdk.QuotaExceeded,
				"There are %d groups, which is the limit. Delete one first.", maxGroups)
		}
		c.Groups++
		c.put(threadKey(t.ID), t)
		return nil
	})
	return s.shown(ctx, t, err)
}

// FirstUnread returns the id of the first message of another that the owner has not read, or zero.
func (s *Service) FirstUnread(ctx context.Context, idOrName string) (uint64, error) {
	t, err := findThread(ctx, Owner(), idOrName)
	if err != nil {
		return 0, err
	}
	for entry, err := range sdk.Scan(ctx, following(postPrefix(t.ID), t.ReadThrough)) {
		if err != nil {
			return 0, err
		}
		if !bytes.Equal(entry.Value, encode(owner)) {
			return strconv.ParseUint(strings.TrimPrefix(entry.Key, postPrefix(t.ID)), 10, 64)
		}
	}
	return 0, nil
}

// MarkRead records that the owner has read a thread up to and with this message.
func (s *Service) MarkRead(ctx context.Context, idOrName string, through uint64) (Thread, error) {
	var t threadRecord
	err := s.transact(ctx, func(c *change) (err error) {
		// With nothing to mark nothing is written, so a page that marks what it shows does not wake itself.
		if t, err = findThread(ctx, Owner(), idOrName); err != nil || t.Unread == 0 || through <= t.ReadThrough {
			return err
		}
		t.ReadThrough = min(through, t.Last.ID)
		t.Unread = 0
		for sender, err := range sdk.DecodeJSON[string](sdk.Scan(ctx, following(postPrefix(t.ID), t.ReadThrough))) {
			if err != nil {
				return err
			}
			if sender != owner {
				t.Unread++
			}
		}
		c.put(threadKey(t.ID), t)
		return nil
	})
	return s.shown(ctx, t, err)
}
