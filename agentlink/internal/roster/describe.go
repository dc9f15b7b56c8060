package roster

import (
	"maps"
	"net/url"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/internal/wire"
)

// Summary is a server's state, as the runtime API shows it.
type Summary struct {
	Name        string `json:"name"`
	Description string `json:"description"`
	Transport   string `json:"transport"`
	// Source is "local" for a server of the node's user, and "standalone" for an added one.
	Source    string `json:"source_type"`
	Enabled   bool   `json:"enabled"`
	Status    string `json:"status"`
	ToolCount int    `json:"tool_count"`
	LastError string `json:"last_error,omitempty"`
}

// Variable is a name, and whether it has a value.
type Variable struct {
	Key        string `json:"key"`
	Configured bool   `json:"configured"`
}

// AllowsManage reports whether the broker may add servers and set variables.
func (r *Roster) AllowsManage() bool { return r.opts.AllowManage }

// List describes every server, also those that do not run.
func (r *Roster) List() []Summary {
	list := []Summary{}
	for _, m := range r.current.Load().members {
		list = append(list, m.summary())
	}
	return list
}

// Inspect returns a server's state, and its definition less all that may be secret.
func (r *Roster) Inspect(name string) (Summary, mcpconfig.Dynamic, error) {
	m, err := r.current.Load().find(name)
	if err != nil {
		return Summary{}, mcpconfig.Dynamic{}, err
	}
	return m.summary(), m.definition(), nil
}

// Variables lists those that a server has, and those that it lacks.
func (r *Roster) Variables(name string) ([]Variable, error) {
	m, err := r.current.Load().find(name)
	if err != nil {
		return nil, err
	}
	configured, values := map[string]bool{}, m.Variables
	if m.local != nil {
		values = r.resolve(m).Env
	} else {
		for _, key := range m.Added.Needs() {
			configured[key] = false
		}
	}
	for key := range values {
		configured[key] = true
	}
	list := []Variable{}
	for _, key := range slices.Sorted(maps.Keys(configured)) {
		list = append(list, Variable{key, configured[key]})
	}
	return list, nil
}

func (m *member) summary() Summary {
	definition := m.definition()
	summary := Summary{
		Name: m.Name, Description: definition.Description, Transport: definition.Transport, Source: "standalone",
		Enabled: !m.Disabled, Status: "idle",
	}
	if m.local != nil {
		summary.Source = "local"
	}
	if m.server != nil {
		state := m.server.State()
		summary.Status, summary.ToolCount, summary.LastError = state.Status, len(state.Tools), state.Error
	} else if !m.Disabled {
		summary.Status, summary.LastError = wire.ServerFailed, "the broker added it, and agentlink now runs without "+
			"--allow-remote-manage"
	}
	return summary
}

// definition leaves out a local server's arguments, into which its file may have expanded a key.
func (m *member) definition() (d mcpconfig.Dynamic) {
	if m.local == nil {
		d = *m.Added
	} else {
		program, _, _ := strings.Cut(m.local.Command, " ")
		d = mcpconfig.Dynamic{
			Name: m.Name, Transport: mcpconfig.TransportOf(m.local.URL), URL: m.local.URL, Command: program,
		}
		d.Isolation = m.local.Isolation
	}
	d.URL, d.Enabled = origin(d.URL), new(!m.Disabled)
	return d
}

// origin drops the path too, where some services put the key.
func origin(address string) string {
	u, err := url.Parse(address)
	if err != nil || u.Host == "" {
		return ""
	}
	return u.Scheme + "://" + u.Host
}
