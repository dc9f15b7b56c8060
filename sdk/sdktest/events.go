package sdktest

import (
	"cmp"
	"crypto/rand"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/sdk"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
)

// Publish stands in for the broker or another plugin: it publishes any event, and returns when the plugins have
// handled it. An empty ID or Time is filled in.
func (h *Host) Publish(e sdk.Event) {
	h.t.Helper()
	h.queueEvent(stamped(e))
	h.AwaitEvents()
}

// AwaitEvents returns when the plugins have handled all events so far, also those that they have published.
func (h *Host) AwaitEvents() {
	h.t.Helper()
	busy := func(p *installed) bool { return p.state.WaitingEvents() > 0 }
	for deadline := time.Now().Add(2 * time.Minute); slices.ContainsFunc(h.all(), busy); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			h.t.Fatal("the plugins do not finish handling their events")
		}
	}
}

// Published returns the events that plugins have published, whether or not any listens.
func (h *Host) Published() []sdk.Event {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Clone(h.published)
}

func stamped(e sdk.Event) sdk.Event {
	e.ID, e.Time = cmp.Or(e.ID, "evt_"+strings.ToLower(rand.Text())), cmp.Or(e.Time, time.Now().UTC())
	return e
}

func (h *Host) queueEvent(e sdk.Event) {
	for _, p := range h.all() {
		if !p.Hears(e.Type) {
			continue
		}
		if _, err := p.state.AddEvents([]*pb.Event{{
			Id: e.ID, Type: e.Type, UnixMillis: e.Time.UnixMilli(), Plugin: e.Plugin,
			Text: e.Text, Path: e.Path, Details: e.Details, PrivateTo: e.PrivateTo,
		}}); err != nil {
			h.t.Error(err)
		}
	}
}

func (b fakeBroker) Publish(published *pb.Event) {
	content := sdk.EventContent{Text: published.GetText(), Path: published.GetPath(), Details: published.GetDetails()}
	e := stamped(sdk.Event{Type: published.GetType(), Plugin: published.GetPlugin(), EventContent: content})
	e.PrivateTo = published.GetPrivateTo()
	b.host.queueEvent(e)
	b.host.mu.Lock()
	defer b.host.mu.Unlock()
	b.host.published = append(b.host.published, e)
}

func (b fakeBroker) PublishedTypes() (types []*pb.EventType) {
	byName := func(a, b *installed) int { return strings.Compare(a.GetName(), b.GetName()) }
	for _, p := range slices.SortedFunc(slices.Values(b.host.all()), byName) {
		types = append(types, p.PublishedTypes()...)
	}
	return types
}
