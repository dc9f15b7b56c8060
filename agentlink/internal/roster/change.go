package roster

import (
	"context"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	maxServers   = 128
	maxVariables = 64
	maxValue     = 32 << 10
)

var addedName = regexp.MustCompile(`^[A-Za-z0-9][\w.-]{0,63}$`)

// permit guards all that could run something which the node's user did not choose.
func (r *Roster) permit(what string) error {
	if r.opts.AllowManage {
		return nil
	}
	return fault.New(fault.Forbidden,
		"%s from the broker can run any program on the node, so agentlink refuses it unless it was started with "+
			"--allow-remote-manage.", what)
}

// Add keeps a new server, and starts it unless it is disabled.
func (r *Roster) Add(ctx context.Context, server mcpconfig.Dynamic) (Summary, error) {
	if err := r.permit("Adding an MCP server"); err != nil {
		return Summary{}, err
	}
	if !addedName.MatchString(server.Name) {
		return Summary{}, fault.New(fault.InvalidArgument,
			"A server's name has up to 64 letters, digits, dots, dashes and underscores, and starts with a "+
				"letter or digit.")
	}
	if err := server.Check(); err != nil {
		return Summary{}, fault.New(fault.InvalidArgument, "The MCP server %q was not added: %v.", server.Name, err)
	}
	rec := record{Name: server.Name, Added: &server, Disabled: server.Enabled != nil && !*server.Enabled}
	server.Enabled, server.Transport = nil, mcpconfig.TransportOf(server.URL)
	return r.change(ctx, func(now *lineup) (*member, error) {
		if now.byName[rec.Name] != nil || rec.Name == wire.BuiltinServer {
			return nil, fault.New(fault.Conflict,
				"The node already has an MCP server named %q. Remove it first, or choose another name.", rec.Name)
		}
		if len(now.members) >= maxServers {
			return nil, fault.New(fault.Conflict,
				"The node has %d MCP servers, which is the limit. Remove one first.", len(now.members))
		}
		return r.apply(rec, nil)
	})
}

// SetEnabled starts or stops a server. Enabling one of the user's own needs no
// permission, since it restores only what the user chose.
func (r *Roster) SetEnabled(ctx context.Context, name string, enabled bool) (Summary, error) {
	return r.edit(ctx, name, func(m *member, rec *record) error {
		rec.Disabled = !enabled
		if enabled && m.local == nil {
			return r.permit("Starting an added MCP server")
		}
		return nil
	})
}

// SetVariable restarts the server if the value is new.
func (r *Roster) SetVariable(ctx context.Context, name, key, value string) error {
	return r.editVariable(ctx, name, key, func(m *member, variables map[string]string) error {
		variables[key] = value
		switch {
		case m.local != nil && m.local.URL != "":
			return fault.New(fault.Conflict,
				"The MCP server %q takes no variables: its URL and headers are in the node's own configuration.", name)
		case len(value) > maxValue || strings.Contains(value, "\x00"):
			return fault.New(fault.InvalidArgument, "A value has at most %d KiB, and no NUL character.", maxValue>>10)
		case len(variables) > maxVariables:
			return fault.New(fault.Conflict,
				"The MCP server %q has %d variables, which is the limit. Unset one first.", name, maxVariables)
		}
		return nil
	})
}

// UnsetVariable reports whether the variable was set.
func (r *Roster) UnsetVariable(ctx context.Context, name, key string) (removed bool, err error) {
	err = r.editVariable(ctx, name, key, func(m *member, variables map[string]string) error {
		_, removed = variables[key]
		if !removed && m.local != nil {
			if _, own := m.local.Env[key]; own {
				return fault.New(fault.Conflict,
					"%s is set in the node's own configuration, which agentlink never rewrites.", key)
			}
		}
		delete(variables, key)
		return nil
	})
	return removed, err
}

func (r *Roster) editVariable(
	ctx context.Context, name, key string, edit func(*member, map[string]string) error,
) error {
	if err := r.permit("Changing an MCP server's environment"); err != nil {
		return err
	}
	if err := mcpconfig.CheckVariable(key); err != nil {
		return fault.New(fault.InvalidArgument, "Nothing was changed: %v.", err)
	}
	_, err := r.edit(ctx, name, func(m *member, rec *record) error {
		rec.Variables = map[string]string{}
		maps.Copy(rec.Variables, m.Variables)
		return edit(m, rec.Variables)
	})
	return err
}

// Remove stops an added server, and forgets it with its variables.
func (r *Roster) Remove(name string) error {
	r.changing.Lock()
	defer r.changing.Unlock()
	now := r.current.Load()
	m, err := now.find(name)
	if err != nil {
		return err
	}
	if m.local != nil {
		return fault.New(fault.Conflict,
			"The MCP server %q is in the node's own configuration, which agentlink never rewrites. "+
				"Disable it instead.", name)
	}
	if err := m.erase(r.opts.Dir); err != nil {
		return r.unsaved(err)
	}
	r.retire(m)
	r.publish(slices.DeleteFunc(slices.Clone(now.members), func(other *member) bool { return other == m }))
	r.opts.Upstream.Log.Info().Str("server", name).Msg("the broker removed an MCP server")
	return nil
}

// Refresh returns a server's tools as it lists them now.
func (r *Roster) Refresh(ctx context.Context, name string) (Summary, []mcp.Raw, error) {
	m, err := r.current.Load().find(name)
	switch {
	case err != nil:
	case m.Disabled:
		err = fault.New(fault.Conflict, "The MCP server %q is disabled. Enable it first.", name)
	case m.server == nil:
		err = r.permit("Starting an added MCP server")
	default:
		err = m.server.Refresh(ctx)
	}
	if err != nil {
		return Summary{}, nil, err
	}
	return m.summary(), m.server.State().Tools, nil
}

func (l *lineup) find(name string) (*member, error) {
	if m := l.byName[name]; m != nil {
		return m, nil
	}
	return nil, fault.New(fault.NotFound, `The node has no MCP server %.100q. "nexusd mcp list" shows them.`, name)
}

// edit lets a server run on if its record stays the same.
func (r *Roster) edit(ctx context.Context, name string, edit func(*member, *record) error) (Summary, error) {
	return r.change(ctx, func(now *lineup) (*member, error) {
		m, err := now.find(name)
		if err != nil {
			return nil, err
		}
		rec := m.record
		if err := edit(m, &rec); err != nil || rec.Disabled == m.Disabled && maps.Equal(rec.Variables, m.Variables) {
			return m, err
		}
		return r.apply(rec, m.local)
	})
}

// change waits for the server outside the lock, so that a slow one can be stopped meanwhile.
func (r *Roster) change(ctx context.Context, change func(*lineup) (*member, error)) (Summary, error) {
	r.changing.Lock()
	m, err := change(r.current.Load())
	r.changing.Unlock()
	if err != nil {
		return Summary{}, err
	}
	awaitStart(ctx, m)
	return m.summary(), nil
}

// apply saves rec before it touches any process. The old one ends before the new
// starts, since both may want the same port or lock.
func (r *Roster) apply(rec record, local *mcpconfig.Server) (*member, error) {
	if err := rec.save(r.opts.Dir); err != nil {
		return nil, r.unsaved(err)
	}
	r.opts.Upstream.Log.Info().Str("server", rec.Name).Bool("enabled", !rec.Disabled).
		Strs("variables", slices.Sorted(maps.Keys(rec.Variables))).Msg("the broker added or changed an MCP server")
	now := r.current.Load()
	members := slices.Clone(now.members)
	i := slices.Index(members, now.byName[rec.Name])
	if i < 0 {
		i, members = len(members), append(members, nil)
	} else {
		r.retire(members[i])
	}
	members[i] = r.launch(rec, local)
	r.publish(members)
	return members[i], nil
}

func (r *Roster) retire(m *member) {
	if m.server != nil {
		m.server.Retire()
		r.opts.Interrupt(m.Name) // a request over HTTP would outlive its session
		m.stop()
	}
}

func (r *Roster) unsaved(err error) error {
	r.opts.Upstream.Log.Error().Err(err).Msg("cannot save a change to an MCP server")
	return fault.New(fault.Unavailable,
		"The node cannot write to its state directory, so nothing was changed. agentlink's log there has the cause.")
}
