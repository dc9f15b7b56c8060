package hostcore

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"unicode"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/lazyregexp"
	"github.com/nexusd/nexusd/internal/wildcard"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

const (
	maxEventTypes = 16
	maxEventText  = 500
	maxDetails    = 8
	maxDetailText = 200
)

var (
	detailPattern = lazyregexp.New(`^[a-z][a-z0-9_]{0,31}$`)
	// Behind the public URL, such a path stays on the broker.
	eventPathPattern = lazyregexp.New(`^(/[A-Za-z0-9_][A-Za-z0-9/_.~%?&=+-]{0,500})?$`)
)

func (d *Declaration) checkEvents() error {
	if len(d.GetEventTypes()) > maxEventTypes {
		return fmt.Errorf("it may have %d types of event", maxEventTypes)
	}
	for _, declared := range d.GetEventTypes() {
		if !ValidName(declared.GetName()) {
			return fmt.Errorf("the event %.64q must be a small letter and up to 31 more, digits or hyphens",
				declared.GetName())
		}
	}
	sharesPrefix := func(own *pb.EventType) bool { return strings.HasPrefix(own.GetName(), d.GetName()+".") }
	if len(d.GetEventTypes()) > 0 && slices.ContainsFunc(protocol.BrokerEventTypes(), sharesPrefix) {
		return fmt.Errorf("the events %s.* are the broker's, so a plugin of this name can publish none", d.GetName())
	}
	return checkEventPatterns(d.GetUses().GetEvents())
}

func checkEventPatterns(patterns []string) error {
	if len(patterns) > protocol.MaxEventPatterns {
		return fmt.Errorf("it may listen for %d patterns of events", protocol.MaxEventPatterns)
	}
	for _, pattern := range patterns {
		if !wildcard.Valid(pattern) || len(pattern) > maxToolName {
			return fmt.Errorf("%.64q is not a type or pattern of events", pattern)
		}
	}
	return nil
}

// PublishedTypes returns the plugin's types of event by their full names.
func (d *Declaration) PublishedTypes() (types []*pb.EventType) {
	for _, declared := range d.GetEventTypes() {
		types = append(types, &pb.EventType{
			Name:        d.GetName() + "." + declared.GetName(),
			Description: plainLine(declared.GetDescription(), maxEventText),
		})
	}
	return types
}

// Hears reports whether the plugin has declared that it listens for a type of event.
func (d *Declaration) Hears(eventType string) bool {
	return protocol.MatchEvent(eventType, d.GetUses().GetEvents()...)
}

// Hears is that of the Declaration, as far as this process has not narrowed it.
func (in *Instance) Hears(eventType string) bool {
	narrowed := in.subscription.Load()
	return (narrowed == nil || protocol.MatchEvent(eventType, *narrowed...)) && in.Declaration.Hears(eventType)
}

func (s hostServer) Subscribe(_ context.Context, request *pb.Subscription) (*pb.Empty, error) {
	active, err := s.lookup(request.GetHandle())
	if err != nil {
		return nil, err
	}
	if active.Kind != protocol.Owner && !s.in.isSelf(active.Caller) {
		return nil, fault.New(fault.Forbidden, "Only an admin and the plugin itself can change what it listens for.")
	}
	if err := checkEventPatterns(request.GetPatterns()); err != nil {
		return nil, fault.New(fault.InvalidArgument, "The plugin cannot subscribe: %v.", err)
	}
	s.in.subscribe(request.GetPatterns())
	return &pb.Empty{}, nil
}

func (in *Instance) subscribe(patterns []string) {
	in.subscription.Store(new(append([]string{}, patterns...)))
	if in.state.Shared != nil {
		in.state.Shared.Subscribed()
	}
}

func (s hostServer) ListEventTypes(_ context.Context, request *pb.Handle) (*pb.EventTypeList, error) {
	if _, err := s.lookup(request.GetHandle()); err != nil {
		return nil, err
	}
	undeclared := func(t *pb.EventType) bool { return !s.in.Declaration.Hears(t.GetName()) }
	all := append(protocol.BrokerEventTypes(), s.Broker.PublishedTypes()...)
	return &pb.EventTypeList{Types: slices.DeleteFunc(all, undeclared)}, nil
}

func (s hostServer) Publish(_ context.Context, request *pb.Publication) (*pb.Empty, error) {
	active, err := s.lookup(request.GetHandle())
	if err != nil {
		return nil, err
	}
	privateTo, err := s.userOf(active, request.GetUserId())
	if err != nil {
		return nil, err
	}
	isDeclared := func(t *pb.EventType) bool { return t.GetName() == request.GetName() }
	if !slices.ContainsFunc(s.in.GetEventTypes(), isDeclared) {
		return nil, fault.New(fault.Forbidden,
			"The plugin %s declares no event named %.64q.", s.in.GetName(), request.GetName())
	}
	valid := len(request.GetDetails()) <= maxDetails && eventPathPattern.MatchString(request.GetPath())
	for name := range request.GetDetails() {
		valid = valid && detailPattern.MatchString(name)
	}
	if !valid || strings.TrimSpace(request.GetText()) == "" {
		return nil, fault.New(fault.InvalidArgument, "An event needs a text. It may have a path on the broker, "+
			"such as /%s, and %d details with names such as node_id.", s.in.GetName(), maxDetails)
	}
	s.Broker.Publish(plainEvent(&pb.Event{
		Type: s.in.GetName() + "." + request.GetName(), Plugin: s.in.GetName(),
		Text: request.GetText(), Path: request.GetPath(), Details: request.GetDetails(), PrivateTo: privateTo,
	}))
	return &pb.Empty{}, nil
}

// plainEvent returns a copy whose texts are short single lines, since users and nodes choose parts of them.
func plainEvent(e *pb.Event) *pb.Event {
	plain := &pb.Event{
		Id: e.GetId(), Type: e.GetType(), Plugin: e.GetPlugin(), UnixMillis: e.GetUnixMillis(),
		Text: plainLine(e.GetText(), maxEventText), Path: e.GetPath(), Details: map[string]string{},
		PrivateTo: e.GetPrivateTo(),
	}
	for name, value := range e.GetDetails() {
		if value != "" {
			plain.Details[name] = plainLine(value, maxDetailText)
		}
	}
	return plain
}

// plainLine cuts text to limit characters. It replaces line breaks, escapes and changes of direction with spaces.
func plainLine(text string, limit int) string {
	return strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) {
			return ' '
		}
		return r
	}, fmt.Sprintf("%.*s", limit, text))
}
