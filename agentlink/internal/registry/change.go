package registry

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/lazyregexp"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	maxServers   = 128
	maxVariables = 64
	maxValue     = 32 << 10
)

var addedName = lazyregexp.New(`^[A-Za-z0-9][\w.-]{0,63}$`)

// requireManage guards every change that could run something which the node's user did not choose.
func (r *Registry) requireManage(what string) error {
	if r.opts.AllowManage {
		return nil
	}
	return fault.New(fault.Forbidden,
		"%s from the broker can run any program on the node, so agentlink refuses it unless it was started with "+
			"--allow-remote-manage.", what)
}

// Add keeps a new server, and starts it unless it is disabled.
func (r *Registry) Add(ctx context.Context, server mcpconfig.Dynamic) (Summary, error) {
	if err := r.requireManage("Adding an MCP server"); err != nil {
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
	server.Enabled = nil
	server.Transport = cmp.Or(server.Transport, mcpconfig.TransportOf(server.URL))
	return r.change(ctx, func(now *snapshot) (*entry, error) {
		if now.byName[rec.Name] != nil || rec.Name == wire.BuiltinServer {
			return nil, fault.New(fault.Conflict,
				"The node already has an MCP server named %q. Remove it first, or choose another name.", rec.Name)
		}
		if len(now.entries) >= maxServers {
			return nil, fault.New(fault.Conflict,
				"The node has %d MCP servers, which is the limit. Remove one first.", len(now.entries))
		}
		return r.apply(rec, nil)
	})
}

// Edit changes an added server, and restarts it. It keeps its variables, and its tokens unless its URL changes.
func (r *Registry) Edit(ctx context.Context, name string, change mcpconfig.Change) (Summary, error) {
	if err := r.requireManage("Editing an MCP server"); err != nil {
		return Summary{}, err
	}
	return r.change(ctx, func(now *snapshot) (*entry, error) {
		e, err := now.find(name)
		if err != nil {
			return nil, err
		}
		if e.local != nil {
			return nil, fault.New(fault.Conflict,
				"The MCP server %q is in the node's own configuration, which agentlink never rewrites.", name)
		}
		rec := e.record
		rec.Added = new(change.Apply(*e.Added))
		if err := rec.Added.Check(); err != nil {
			return nil, fault.New(fault.InvalidArgument, "The MCP server %q was not changed: %v.", name, err)
		}
		if e.oauth != nil && rec.Added.URL != e.Added.URL {
			if err := e.oauth.SignOut(); err != nil {
				return nil, r.saveError(err)
			}
		}
		return r.apply(rec, nil)
	})
}

// SetEnabled starts or stops a server. Enabling one of the user's own needs no
// permission, since it restores only what the user chose.
func (r *Registry) SetEnabled(ctx context.Context, name string, enabled bool) (Summary, error) {
	return r.edit(ctx, name, func(e *entry, rec *record) error {
		rec.Disabled = !enabled
		if enabled && e.local == nil {
			return r.requireManage("Starting an added MCP server")
		}
		return nil
	})
}

// SetVariable restarts the server if the value is new.
func (r *Registry) SetVariable(ctx context.Context, name, key, value string) error {
	return r.editVariable(ctx, name, key, func(e *entry, variables map[string]string) error {
		variables[key] = value
		switch {
		case e.local != nil && e.local.URL != "":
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
func (r *Registry) UnsetVariable(ctx context.Context, name, key string) (removed bool, err error) {
	err = r.editVariable(ctx, name, key, func(e *entry, variables map[string]string) error {
		_, removed = variables[key]
		if !removed && e.local != nil {
			if _, own := e.local.Env[key]; own {
				return fault.New(fault.Conflict,
					"%s is set in the node's own configuration, which agentlink never rewrites.", key)
			}
		}
		delete(variables, key)
		return nil
	})
	return removed, err
}

func (r *Registry) editVariable(
	ctx context.Context, name, key string, edit func(*entry, map[string]string) error,
) error {
	if err := r.requireManage("Changing an MCP server's environment"); err != nil {
		return err
	}
	if err := mcpconfig.CheckVariable(key); err != nil {
		return fault.New(fault.InvalidArgument, "Nothing was changed: %v.", err)
	}
	_, err := r.edit(ctx, name, func(e *entry, rec *record) error {
		rec.Variables = map[string]string{}
		maps.Copy(rec.Variables, e.Variables)
		return edit(e, rec.Variables)
	})
	return err
}

// Remove stops an added server, and forgets it with its variables and tokens.
func (r *Registry) Remove(name string) error {
	r.changeMu.Lock()
	defer r.changeMu.Unlock()
	now := r.current.Load()
	e, err := now.find(name)
	if err != nil {
		return err
	}
	if e.local != nil {
		return fault.New(fault.Conflict,
			"The MCP server %q is in the node's own configuration, which agentlink never rewrites. "+
				"Disable it instead.", name)
	}
	if e.oauth != nil {
		err = e.oauth.SignOut()
	}
	if err != nil {
		return r.saveError(err)
	}
	if err := e.remove(r.opts.Dir); err != nil {
		return r.saveError(err)
	}
	r.retire(e)
	r.publish(slices.DeleteFunc(slices.Clone(now.entries), func(other *entry) bool { return other == e }))
	r.opts.Upstream.Log.Info().Str("server", name).Msg("the broker removed an MCP server")
	return nil
}

// Refresh returns a server's tools as it lists them now.
func (r *Registry) Refresh(ctx context.Context, name string) (Summary, []mcp.Raw, error) {
	e, err := r.findRunning(name)
	if err == nil {
		err = e.server.Refresh(ctx)
	}
	if err != nil {
		return Summary{}, nil, err
	}
	return e.summary(), e.server.State().Tools, nil
}

func (r *Registry) findRunning(name string) (*entry, error) {
	e, err := r.current.Load().find(name)
	switch {
	case err != nil:
	case e.Disabled:
		err = fault.New(fault.Conflict, "The MCP server %q is disabled. Enable it first.", name)
	case e.server == nil:
		err = r.requireManage("Starting an added MCP server")
	}
	return e, err
}

func (s *snapshot) find(name string) (*entry, error) {
	if e := s.byName[name]; e != nil {
		return e, nil
	}
	return nil, fault.New(fault.NotFound, `The node has no MCP server %.100q. "nexusd mcp list" shows them.`, name)
}

// edit lets a server run on if its record stays the same.
func (r *Registry) edit(ctx context.Context, name string, edit func(*entry, *record) error) (Summary, error) {
	return r.change(ctx, func(now *snapshot) (*entry, error) {
		e, err := now.find(name)
		if err != nil {
			return nil, err
		}
		rec := e.record
		err = edit(e, &rec)
		if err != nil || rec.Disabled == e.Disabled && maps.Equal(rec.Variables, e.Variables) {
			return e, err
		}
		return r.apply(rec, e.local)
	})
}

// change waits for the server outside the lock, so that a slow one can be stopped meanwhile.
func (r *Registry) change(ctx context.Context, change func(*snapshot) (*entry, error)) (Summary, error) {
	r.changeMu.Lock()
	e, err := change(r.current.Load())
	r.changeMu.Unlock()
	if err != nil {
		return Summary{}, err
	}
	awaitStart(ctx, e)
	return e.summary(), nil
}

// apply saves rec before it touches any process. The old one ends before the new
// starts, since both may want the same port or lock.
func (r *Registry) apply(rec record, local *mcpconfig.Server) (*entry, error) {
	if err := rec.save(r.opts.Dir); err != nil {
		return nil, r.saveError(err)
	}
	r.opts.Upstream.Log.Info().Str("server", rec.Name).Bool("enabled", !rec.Disabled).
		Strs("variables", slices.Sorted(maps.Keys(rec.Variables))).Msg("the broker added or changed an MCP server")
	now := r.current.Load()
	entries := slices.Clone(now.entries)
	i := slices.Index(entries, now.byName[rec.Name])
	if i < 0 {
		i = len(entries)
		entries = append(entries, nil)
	} else {
		r.retire(entries[i])
	}
	entries[i] = r.launch(rec, local)
	r.publish(entries)
	return entries[i], nil
}

func (r *Registry) retire(e *entry) {
	if e.server != nil {
		e.server.Retire()
		r.opts.Interrupt(e.Name) // a request over HTTP would outlive its session
		e.stop()
	}
}

func (r *Registry) saveError(err error) error {
	r.opts.Upstream.Log.Error().Err(err).Msg("cannot save a change to an MCP server")
	return fault.New(fault.Unavailable,
		"The node cannot write to its state directory, so nothing was changed. agentlink's log there has the cause.")
}
