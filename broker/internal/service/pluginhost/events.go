package pluginhost

import (
	"context"
	"errors"

	"github.com/nexusd/nexusd/broker/internal/core/event"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/hostcore"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// hears goes by the manifest while no process runs, so that an event waits for the next one.
func (p *plugin) hears(eventType string) bool {
	v := p.version.Load()
	if !v.enabled || !v.Hears(eventType) {
		return false
	}
	if !p.host.leads() {
		narrowed := p.host.bulletin.Load().Plugins[p.name].Events
		return narrowed == nil || protocol.MatchEvent(eventType, *narrowed...)
	}
	process := p.running()
	return process == nil || process.instance.Hears(eventType)
}

// Wants implements event.Sink.
func (h *Host) Wants(eventType string) bool {
	for _, p := range *h.plugins.Load() {
		if p.hears(eventType) {
			return true
		}
	}
	return false
}

// Accept implements event.Sink.
func (h *Host) Accept(events []event.Event) {
	for _, p := range h.sorted() {
		p.accept(events)
	}
}

func (p *plugin) accept(events []event.Event) {
	p.accepting.Lock()
	defer p.accepting.Unlock()
	var heard []*pb.Event
	for _, e := range events {
		if p.hears(e.Type) {
			heard = append(heard, &pb.Event{
				Id: e.ID, Type: e.Type, UnixMillis: e.Time.UnixMilli(), Plugin: e.Plugin,
				Text: e.Text, Path: e.Path, Details: e.Details, PrivateTo: e.PrivateTo,
			})
		}
	}
	if p.host.opts.Cluster != nil {
		if err := p.state.QueueEvents(heard, p.storeEvents); err != nil {
			p.log.Error().Err(err).Int("count", len(heard)).Msg("cannot store the plugin's events; they may be lost")
		}
		return
	}
	dropped, err := p.state.AddEvents(heard)
	p.logDropped(dropped)
	if err != nil {
		p.log.Warn().Err(err).Msg("cannot store the plugin's events; they wait in memory only")
	}
}

func (p *plugin) logDropped(count int) {
	if count > 0 {
		p.log.Warn().Int("count", count).Msg("too many events wait for the plugin; the oldest were dropped")
	}
}

// storeEvents leaves them for the leader. It stores none for a plugin that the leader has just disabled or removed.
func (p *plugin) storeEvents(add func(hostcore.Tx) error) error {
	h := p.host
	defer clock.Wake(h.wake.events)
	return h.opts.Store.Update(context.Background(), func(tx store.Tx) error {
		stored, err := store.GetJSON[record](tx, keyPrefix+p.name)
		if errors.Is(err, store.ErrNotFound) {
			stored.Enabled, err = p.version.Load().bundled != nil, nil
		}
		if err != nil || !stored.Enabled {
			return err
		}
		return h.marking(eventsMark, storageOf(h.opts.Store, p.name).within(add))(tx)
	})
}

// collectEvents has the leader queue what any broker has stored.
func (h *Host) collectEvents() (err error) {
	h.collecting.Lock()
	defer h.collecting.Unlock()
	for _, p := range h.sorted() {
		if h.leads() && len(p.version.Load().GetUses().GetEvents()) > 0 {
			dropped, failed := p.state.CollectEvents()
			p.logDropped(dropped)
			err = errors.Join(err, failed)
		}
	}
	return err
}

func (b brokerView) Publish(e *pb.Event) {
	b.host.opts.Events.Publish(event.Event{
		Type: e.GetType(), Plugin: e.GetPlugin(), Text: e.GetText(), Path: e.GetPath(), Details: e.GetDetails(),
		PrivateTo: e.GetPrivateTo(),
	})
}

func (b brokerView) PublishedTypes() (types []*pb.EventType) {
	for _, p := range b.host.sorted() {
		types = append(types, p.version.Load().PublishedTypes()...)
	}
	return types
}
