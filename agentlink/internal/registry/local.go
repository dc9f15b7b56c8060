package registry

import (
	"fmt"
	"slices"
	"sync"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/internal/wire"
)

// arrange returns an entry, not yet running, for each local server and each added one that none of those hides.
func (r *Registry) arrange(locals []mcpconfig.Server) (entries []*entry, err error) {
	records, err := readRecords(r.opts.Dir)
	if err != nil {
		return nil, err
	}
	taken := map[string]bool{"": true, wire.BuiltinServer: true}
	for _, local := range locals {
		if taken[local.Name] {
			return nil, fmt.Errorf("the MCP server name %q is empty or taken; choose another", local.Name)
		}
		e := &entry{record: record{Name: local.Name}, local: &local}
		isItsRecord := func(rec record) bool { return rec.Name == local.Name && rec.Added == nil }
		if i := slices.IndexFunc(records, isItsRecord); i >= 0 {
			e.record = records[i]
		}
		entries = append(entries, e)
		taken[local.Name] = true
	}
	for _, rec := range records {
		switch {
		case rec.Added == nil:
		case taken[rec.Name]:
			r.opts.Upstream.Log.Warn().Str("server", rec.Name).
				Msg("an MCP server that the broker added is left out, because one of yours has its name")
		default:
			entries = append(entries, &entry{record: rec})
		}
	}
	return entries, nil
}

// SetLocal replaces the servers of the node's user. Those whose entries are the same run on, with their calls.
func (r *Registry) SetLocal(locals []mcpconfig.Server) error {
	r.changeMu.Lock()
	defer r.changeMu.Unlock()
	if slices.EqualFunc(locals, r.opts.Local, mcpconfig.Server.Equal) {
		return nil // some editors save their file all the time
	}
	entries, err := r.arrange(locals)
	if err != nil {
		return err
	}
	r.opts.Local = locals
	now := r.current.Load()
	for i, e := range entries {
		if old := now.byName[e.Name]; old != nil && old.sameDefinition(e) {
			entries[i] = old
		}
	}
	// The old ones end before the new start, since both may want the same port or lock.
	var stopping sync.WaitGroup
	for _, old := range now.entries {
		if !slices.Contains(entries, old) {
			r.opts.Upstream.Log.Info().Str("server", old.Name).Msg("the MCP config has changed or removed a server")
			stopping.Go(func() { r.retire(old) })
		}
	}
	stopping.Wait()
	for i, e := range entries {
		if e != now.byName[e.Name] {
			entries[i] = r.launch(e.record, e.local)
		}
	}
	r.publish(entries)
	return nil
}

func (e *entry) sameDefinition(other *entry) bool {
	if e.local == nil || other.local == nil {
		return e.local == other.local
	}
	return e.local.Equal(*other.local)
}
