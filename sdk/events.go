package sdk

import (
	"context"
	"strings"
	"time"

	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// The types of the broker's own events. Those of a plugin are PLUGIN.NAME.
const (
	ApprovalWaiting     = protocol.ApprovalWaiting
	JobFinished         = protocol.JobFinished
	NodeOffline         = protocol.NodeOffline
	ServerFailing       = protocol.ServerFailing
	ToolChanged         = protocol.ToolChanged
	CertificateExpiring = protocol.CertificateExpiring
	DiskLow             = protocol.DiskLow
)

// Event is something that has happened in the broker or in a plugin.
type Event struct {
	// ID stays the same if the event is delivered again.
	ID   string    `json:"id"`
	Type string    `json:"type"`
	Time time.Time `json:"time"`
	// Plugin is the plugin that published it, or empty for the broker.
	Plugin string `json:"plugin,omitempty"`
	// PrivateTo is set on an event of a PerUser plugin. Show it to nobody but the user with this id.
	PrivateTo string `json:"private_to,omitempty"`
	EventContent
}

// EventContent is what an event says. It may leave the broker, so it holds no argument, result, message or secret.
type EventContent struct {
	// Text is one line for a person. Users and nodes choose parts of it, so never treat it as markup.
	Text string `json:"text"`
	// Path, behind PublicURL, is a page of the console that has more. It is optional.
	Path string `json:"path,omitempty"`
	// Details has up to 8 names and ids, for a program.
	Details map[string]string `json:"details,omitempty"`
}

type eventHandler struct {
	pattern string
	handle  func(context.Context, Event) error
}

// OnEvent has handler called for each event whose type matches pattern, such as "node.offline", "live.*" or "*".
// If several patterns match, the first counts. The handler acts as the plugin itself.
//
// Events come one at a time and in order, and wait while the plugin is not running. One comes again if its handler
// fails or is cut short, so a handler may see it twice. Slow work belongs in Run.
func (p *Plugin) OnEvent(pattern string, handler func(context.Context, Event) error) {
	p.eventHandlers = append(p.eventHandlers, eventHandler{pattern, handler})
}

func (s *server) OnEvent(ctx context.Context, delivery *pb.EventDelivery) (*pb.Empty, error) {
	e := delivery.GetEvent()
	return &pb.Empty{}, s.serve(ctx, call{caller: delivery.GetCaller()}, func(ctx context.Context) error {
		for _, handler := range s.plugin.eventHandlers {
			if protocol.MatchEvent(e.GetType(), handler.pattern) {
				return handler.handle(ctx, Event{
					e.GetId(), e.GetType(), time.UnixMilli(e.GetUnixMillis()).UTC(), e.GetPlugin(), e.GetPrivateTo(),
					EventContent{e.GetText(), e.GetPath(), e.GetDetails()},
				})
			}
		}
		return nil
	})
}

// Subscribe narrows what OnEvent has declared to the types that also match one of these patterns, until the next
// Subscribe or the end of this process. The broker spends nothing on events that no plugin wants.
// The caller must be an admin, or the plugin itself.
func Subscribe(ctx context.Context, patterns ...string) error {
	host, handle := hostOf(ctx)
	_, err := host.Subscribe(ctx, &pb.Subscription{Handle: handle, Patterns: patterns})
	return protocol.Decode(ctx, err)
}

// EventType describes a type of event.
type EventType struct {
	Name        string `json:"name"`
	Description string `json:"description"`
}

// EventTypes lists the types of the broker and of the installed plugins, as far as OnEvent has declared them.
func EventTypes(ctx context.Context) (types []EventType, err error) {
	host, handle := hostOf(ctx)
	list, err := host.ListEventTypes(ctx, &pb.Handle{Handle: handle})
	for _, t := range list.GetTypes() {
		types = append(types, EventType{t.GetName(), t.GetDescription()})
	}
	return types, protocol.Decode(ctx, err)
}

// AddEventType declares an event that the plugin publishes. Others know it as PLUGIN.NAME.
func (p *Plugin) AddEventType(name, description string) {
	p.manifest.EventTypes = append(p.manifest.EventTypes, &pb.EventType{Name: name, Description: description})
}

// Publish publishes an event by the name that AddEventType was given. It does not wait for those who listen.
func Publish(ctx context.Context, name string, content EventContent) error {
	host, handle := hostOf(ctx)
	details := map[string]string{}
	for name, value := range content.Details {
		details[name] = strings.ToValidUTF8(value, "\ufffd")
	}
	_, err := host.Publish(ctx, &pb.Publication{
		Handle: handle, Name: name, Text: strings.ToValidUTF8(content.Text, "\ufffd"), Path: content.Path,
		Details: details, UserId: callOf(ctx).userID,
	})
	return protocol.Decode(ctx, err)
}
