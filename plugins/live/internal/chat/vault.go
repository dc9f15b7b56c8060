package chat

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/page"
	"github.com/nexusd/nexusd/sdk/textutil"
)

const (
	// Every message is searched for every value.
	maxSecrets = 256
	maxValue   = 32 << 10
	// maxNeeds is how many keys one message can ask for.
	maxNeeds = 8
)

// VaultEntry is all that is shown of a stored key.
type VaultEntry struct {
	Name string `json:"name"`
	// AllAgents includes those made later. Otherwise only Agents may use it.
	AllAgents bool      `json:"all_agents"`
	Agents    []string  `json:"agents"`
	CreatedAt time.Time `json:"created_at"`
	UpdatedAt time.Time `json:"updated_at"`
}

// VaultChange stores or changes a key. What it leaves out stays as it is, and a new key is for all agents.
type VaultChange struct {
	Value *string `json:"value,omitempty"`
	// Agents, unless nil, become the only ones who may use it. AddAgents join those who may.
	Agents    []string `json:"agents,omitzero"`
	AddAgents []string `json:"add_agents,omitempty"`
	AllAgents *bool    `json:"all_agents,omitempty"`
	// OnlyNew refuses a name that is taken, since a replaced value cannot be had back.
	OnlyNew bool `json:"only_new,omitempty"`
}

type secretRecord struct {
	Name      string    `json:"name"`
	Value     string    `json:"value"`
	AllAgents bool      `json:"all_agents"`
	Agents    []Member  `json:"agents,omitempty"`
	CreatedAt time.Time `json:"created_at"`
	UpdatedAt time.Time `json:"updated_at"`
}

func (r secretRecord) allows(member Member) bool {
	return r.AllAgents || member == Owner() || slices.Contains(r.Agents, member)
}

func (r secretRecord) entry(ctx context.Context) (VaultEntry, error) {
	agents, err := remaining(ctx, r.Agents)
	return VaultEntry{r.Name, r.AllAgents, namesOf(agents), r.CreatedAt, r.UpdatedAt}, err
}

// loadSecret returns a record without a name if there is none.
func loadSecret(ctx context.Context, name string) (secretRecord, error) {
	record, _, err := sdk.GetJSON[secretRecord](ctx, vaultKey(strings.TrimSpace(name)))
	return record, err
}

func errNoSecret(name string) error {
	return sdk.Errorf(sdk.NotFound, "The vault has no key named %.128q.", name)
}

func (v VaultChange) check(name string) error {
	switch {
	case !isLabel(name):
		return errLabel("a key")
	case v.Agents != nil && v.AllAgents != nil && *v.AllAgents:
		return sdk.Invalidf("A key is for all agents or for chosen ones. Say only one of the two.")
	case v.Value == nil:
	case len(*v.Value) > maxValue:
		return page.At("value", sdk.Errorf(sdk.TooLarge, "A vault value may be %d KiB.", maxValue>>10))
	case strings.TrimSpace(*v.Value) == "" || !utf8.ValidString(*v.Value) || strings.ContainsRune(*v.Value, 0):
		return page.At("value", sdk.Invalidf("A vault value is text that is not blank. Store binary data as Base64."))
	}
	return nil
}

// SetSecret stores a key, replaces its value, or changes who may use it.
func (s *Service) SetSecret(ctx context.Context, name string, v VaultChange) (VaultEntry, error) {
	name = strings.TrimSpace(name)
	if err := v.check(name); err != nil {
		return VaultEntry{}, err
	}
	var record secretRecord
	err := s.transact(ctx, func(c *change) (err error) {
		record, err = loadSecret(ctx, name)
		switch found := record.Name != ""; {
		case err != nil:
			return err
		case found && v.OnlyNew:
			return page.At("name", sdk.Errorf(sdk.Conflict,
				"The vault has a key named %q already. Change that one, or choose another name.", record.Name))
		case found:
		case v.Value == nil:
			return errNoSecret(name)
		case c.Secrets >= maxSecrets:
			return sdk.Errorf(sdk.QuotaExceeded,
				"The vault has %d keys, which is the limit. Remove one first.", maxSecrets)
		default:
			c.Secrets++
			record = secretRecord{Name: name, AllAgents: len(v.AddAgents) == 0, CreatedAt: s.now().UTC()}
		}
		record.UpdatedAt = s.now().UTC()
		if v.Value != nil {
			record.Value = *v.Value
		}
		if err := record.grant(ctx, v); err != nil {
			return err
		}
		c.ops[vaultKey(name)] = sdk.PutSealed(vaultKey(name), encode(record))
		return sdk.Audit(ctx, "vault.set", record.Name)
	})
	if err != nil {
		return VaultEntry{}, err
	}
	return record.entry(ctx)
}

func (r *secretRecord) grant(ctx context.Context, v VaultChange) error {
	names := v.Agents
	r.AllAgents = r.AllAgents && names == nil
	if names == nil {
		kept, err := remaining(ctx, r.Agents)
		if err != nil {
			return err
		}
		names = namesOf(kept)
	}
	agents, err := findAgents(ctx, slices.Concat(names, v.AddAgents))
	if v.AllAgents != nil {
		r.AllAgents = *v.AllAgents
	}
	r.Agents = agents
	if r.AllAgents {
		r.Agents = nil
	}
	return err
}

// RemoveSecret deletes a key.
func (s *Service) RemoveSecret(ctx context.Context, name string) (entry VaultEntry, err error) {
	err = s.transact(ctx, func(c *change) error {
		if entry, err = s.VaultEntry(ctx, name); err != nil {
			return err
		}
		c.Secrets--
		c.remove(vaultKey(entry.Name))
		return sdk.Audit(ctx, "vault.remove", entry.Name)
	})
	return entry, err
}

func secretsFor(ctx context.Context, member Member) ([]secretRecord, error) {
	records, err := loadAll[secretRecord](ctx, vaultPrefix)
	slices.SortFunc(records, func(a, b secretRecord) int {
		return cmp.Compare(strings.ToLower(a.Name), strings.ToLower(b.Name))
	})
	return slices.DeleteFunc(records, func(r secretRecord) bool { return !r.allows(member) }), err
}

// Vault lists the stored keys by name, without their values.
func (s *Service) Vault(ctx context.Context) (entries []VaultEntry, err error) {
	records, err := secretsFor(ctx, Owner())
	entries = make([]VaultEntry, len(records))
	for i := 0; i < len(records) && err == nil; i++ {
		entries[i], err = records[i].entry(ctx)
	}
	return entries, err
}

// VaultEntry returns one of them.
func (s *Service) VaultEntry(ctx context.Context, name string) (VaultEntry, error) {
	record, err := loadSecret(ctx, name)
	if err != nil || record.Name == "" {
		return VaultEntry{}, cmp.Or(err, errNoSecret(name))
	}
	return record.entry(ctx)
}

// SecretNames lists the keys that an agent may use.
func (s *Service) SecretNames(ctx context.Context, agent Member) ([]string, error) {
	records, err := secretsFor(ctx, agent)
	names := []string{}
	for _, record := range records {
		names = append(names, record.Name)
	}
	return names, err
}

// Pull returns a value to an agent, once the audit log has that on disk. A key
// that it may not use is one that does not exist.
func (s *Service) Pull(ctx context.Context, agent Member, name string) (string, error) {
	name = strings.TrimSpace(name)
	if !isLabel(name) {
		return "", errLabel("a key")
	}
	if err := s.checkRate(ctx, agent); err != nil {
		return "", err
	}
	record, err := loadSecret(ctx, name)
	if err != nil {
		return "", err
	}
	if agent == Owner() || !record.allows(agent) {
		subject := cmp.Or(record.Name, "(no such key)") // what was asked for could be anything, a value too
		return "", cmp.Or(sdk.Audit(ctx, "vault.refuse", subject), sdk.Errorf(sdk.NotFound,
			"The vault has no key named %q for you. To ask the owner for it, send them this on a line of its own: %s",
			name, Marker(name)))
	}
	if err := sdk.Audit(ctx, "vault.pull", record.Name); err != nil {
		return "", err
	}
	return record.Value, nil
}

// Marker is the line by which an agent asks for a key that it lacks.
func Marker(name string) string { return "[[need-key: " + name + "]]" }

// Models like to dress such a line as code, as bold or as an item.
var markerLine = textutil.NewRegexp("(?im)^[ \t*`-]*\\[\\[need-key:(.+)\\]\\][ \t\r*`.]*$")

// NeedState says whether the agent that asked for a key has it by now.
type NeedState string

// The states of a Need.
const (
	// Missing is a key that the vault lacks.
	Missing NeedState = "missing"
	// Withheld is one that it has, but not for this agent.
	Withheld NeedState = "withheld"
	Granted  NeedState = "granted"
)

// Need is a key that a message asks for.
type Need struct {
	Name string `json:"name"`
	// Agent is the id of the one that asks.
	Agent string    `json:"agent"`
	State NeedState `json:"state"`
}

// SplitMarkers returns the names that a text's markers ask for, and the text without those lines.
func SplitMarkers(text string) (names []string, rest string) {
	rest = markerLine.ReplaceAllStringFunc(text, func(line string) string {
		name := strings.TrimSpace(markerLine.FindStringSubmatch(line)[1])
		switch {
		case slices.ContainsFunc(names, func(known string) bool { return vaultKey(known) == vaultKey(name) }):
		case !isLabel(name) || len(names) == maxNeeds:
			return line
		default:
			names = append(names, name)
		}
		return ""
	})
	return names, rest
}

func needsOf(ctx context.Context, m messageRecord) (needs []Need, err error) {
	names, _ := SplitMarkers(m.Text)
	for _, name := range names {
		need := Need{name, m.From.ID, Missing}
		switch record, err := loadSecret(ctx, name); {
		case err != nil:
			return nil, err
		case record.allows(m.From):
			need.State = Granted
		case record.Name != "":
			need.State = Withheld
		}
		needs = append(needs, need)
	}
	return needs, nil
}
