package registry

import (
	"cmp"
	"maps"
	"net/url"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/agentlink/internal/upstream"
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
	Warning   string `json:"warning,omitempty"`
	// SignedIn is set for a server whose OAuth tokens the node has.
	SignedIn bool `json:"signed_in,omitempty"`
	upstream.Failures
}

// Variable is a name, and whether it has a value.
type Variable struct {
	Key        string `json:"key"`
	Configured bool   `json:"configured"`
}

// AllowsManage reports whether the broker may add servers and set variables.
func (r *Registry) AllowsManage() bool { return r.opts.AllowManage }

// List describes every server, also those that do not run.
func (r *Registry) List() []Summary {
	list := []Summary{}
	for _, e := range r.current.Load().entries {
		list = append(list, e.summary())
	}
	return list
}

// Inspect returns a server's state, and its definition less all that may be secret.
func (r *Registry) Inspect(name string) (Summary, mcpconfig.Dynamic, error) {
	e, err := r.current.Load().find(name)
	if err != nil {
		return Summary{}, mcpconfig.Dynamic{}, err
	}
	return e.summary(), e.definition(), nil
}

// Log returns the end of what a server's processes have written to stderr.
func (r *Registry) Log(name string) (text string, truncated bool, err error) {
	e, err := r.current.Load().find(name)
	if err == nil && e.history != nil {
		text, truncated = e.history.Log()
	}
	return text, truncated, err
}

// Variables lists those that a server has, and those that it lacks.
func (r *Registry) Variables(name string) ([]Variable, error) {
	e, err := r.current.Load().find(name)
	if err != nil {
		return nil, err
	}
	configured := map[string]bool{}
	values := e.Variables
	if e.local != nil {
		values = r.resolve(e).Env
	} else {
		for _, key := range e.Added.Needs() {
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

func (e *entry) summary() Summary {
	definition := e.definition()
	summary := Summary{
		Name: e.Name, Description: definition.Description, Transport: definition.Transport, Source: "standalone",
		Enabled: !e.Disabled, Status: "idle", SignedIn: e.oauth.SignedIn(),
	}
	if e.history != nil {
		summary.Failures = e.history.Failures()
	}
	if e.local != nil {
		summary.Source = "local"
	}
	if e.server != nil {
		state := e.server.State()
		summary.Status = state.Status
		summary.Transport = cmp.Or(e.server.Transport(), summary.Transport)
		summary.ToolCount = len(state.Tools)
		summary.LastError = state.Error
		summary.Warning = state.Warning
	} else if !e.Disabled {
		summary.Status = wire.ServerFailed
		summary.LastError = "the broker added it, and agentlink now runs without --allow-remote-manage"
	}
	return summary
}

// definition leaves out a local server's arguments, into which its file may have expanded a key.
func (e *entry) definition() (d mcpconfig.Dynamic) {
	if e.local == nil {
		d = *e.Added
	} else {
		program, _, _ := strings.Cut(e.local.Command, " ")
		d = mcpconfig.Dynamic{
			Name: e.Name, Transport: mcpconfig.TransportOf(e.local.URL), URL: e.local.URL, Command: program,
		}
		d.Isolation = e.local.Isolation
		if e.local.SSE {
			d.Transport = mcpconfig.TransportSSE
		}
	}
	d.URL = origin(d.URL)
	d.Enabled = new(!e.Disabled)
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
