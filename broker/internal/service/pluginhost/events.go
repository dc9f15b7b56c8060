package pluginhost

import (
	"github.com/nexusd/nexusd/broker/internal/core/event"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
)

// hears goes by the manifest while no process runs, so that an event waits for the next one.
func (p *plugin) hears(eventType string) bool {
	v := p.version.Load()
	if !v.enabled || !v.Hears(eventType) {
		return false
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
	dropped, err := p.state.AddEvents(heard)
	if dropped > 0 {
		p.log.Warn().Int("count", dropped).Msg("too many events wait for the plugin; the oldest were dropped")
	}
	if err != nil {
		p.log.Warn().Err(err).Msg("cannot store the plugin's events; they wait in memory only")
	}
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
