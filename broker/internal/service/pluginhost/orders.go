package pluginhost

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

const (
	orderService = "nexusd.Orders"
	// statusTimeout is how long a question about the plugins' state waits for the leader.
	statusTimeout = 2 * time.Second
	filePart      = 256 << 10
)

// order is a management request, which the leader carries out. The broker that gives it has authorized it.
type order struct {
	By      auditor        `json:"by,omitzero"`
	Name    string         `json:"name,omitzero"`
	Action  string         `json:"action,omitzero"`
	Purge   bool           `json:"purge,omitzero"`
	Changes settingChanges `json:"changes,omitzero"`
	Guard   GuardChange    `json:"guard,omitzero"`
	Names   []string       `json:"names,omitzero"`
	After   int64          `json:"after,omitzero"`
	Limit   int            `json:"limit,omitzero"`
	Lines   []LogLine      `json:"lines,omitzero"`

	file io.Reader
}

// settingChanges travel as bytes, since the leader is the one to say whether they are JSON.
type settingChanges map[string]mcp.Raw

func (c settingChanges) MarshalJSON() ([]byte, error) {
	plain := map[string][]byte{}
	for name, value := range c {
		plain[name] = value
	}
	return json.Marshal(plain)
}

func (c *settingChanges) UnmarshalJSON(data []byte) error {
	var plain map[string][]byte
	err := json.Unmarshal(data, &plain)
	*c = settingChanges{}
	for name, value := range plain {
		(*c)[name] = value
	}
	return err
}

// auditor is all that an order needs of who gave it.
type auditor struct {
	Record audit.Record `json:"record"`
	Share  string       `json:"share"`
}

func auditorOf(by *authn.Principal) auditor {
	record := by.AuditRecord("", "")
	return auditor{record, record.Share}
}

func (by auditor) record(action, subject string) audit.Record {
	record := by.Record
	record.Action, record.Subject, record.Share = action, subject, by.Share
	return record
}

// handlerOf returns what carries out the orders of this name, or nil.
func (h *Host) handlerOf(name string) func(context.Context, order) (any, error) {
	return map[string]func(context.Context, order) (any, error){
		"install": h.install, "inspect": h.inspect, "control": h.control, "remove": h.remove,
		"configure": h.configure, "check-settings": h.checkSettings, "test-settings": h.testSettings,
		"edit-guard": h.editGuard, "order-guards": h.orderGuards, "remove-user": h.removeUser,
		"list": h.list, "info": h.info, "state": h.state, "log": h.log, "guards": h.listGuards,
		"guard-lines": h.takeGuardLines,
	}[name]
}

// give has the leader carry out an order, at most once.
func give[Out any](ctx context.Context, h *Host, name string, o order) (out Out, err error) {
	err = h.atLeader(ctx, func() error {
		result, err := h.handlerOf(name)(ctx, o)
		out, _ = result.(Out) // it is nil after some failures
		return err
	}, func(leader *grpc.ClientConn) error { return sendOrder(ctx, leader, name, o, &out) })
	return out, err
}

// tell is give for an order that has no result.
func (h *Host) tell(ctx context.Context, name string, o order) error {
	_, err := give[any](ctx, h, name, o)
	return err
}

// status asks the leader about the plugins. While there is none, it answers with what this broker knows.
func status[Out any](h *Host, name string, o order) (Out, error) {
	ctx, cancel := context.WithTimeoutCause(context.Background(), statusTimeout, errNoLeader)
	defer cancel()
	out, err := give[Out](ctx, h, name, o)
	if errors.Is(err, errNoLeader) || errors.Is(err, errLeaderLost) {
		var result any
		result, err = h.handlerOf(name)(ctx, o)
		out, _ = result.(Out)
	}
	return out, err
}

// reply is what the leader sends. Without any of its fields, it says that the leader listens.
type reply struct {
	WantsFile  bool            `json:"wants_file,omitzero"`
	NotLeading bool            `json:"not_leading,omitzero"`
	Value      json.RawMessage `json:"value,omitzero"`
	Err        *fault.Error    `json:"error,omitzero"`
	Field      string          `json:"field,omitzero"`
}

func replyOf(ctx context.Context, value any, err error) reply {
	switch {
	case errors.Is(err, errNotLeading):
		return reply{NotLeading: true}
	case err != nil:
		return reply{Err: fault.Public(ctx, err), Field: fault.FieldOf(err)}
	}
	return reply{Value: mcp.Encode(value)}
}

func (r reply) into(out any) error {
	switch {
	case r.NotLeading:
		return errNotLeading
	case r.Err != nil:
		return fault.At(r.Field, r.Err)
	}
	return json.Unmarshal(r.Value, out)
}

// messages is either end of a gRPC stream.
type messages interface {
	SendMsg(any) error
	RecvMsg(any) error
}

func sendJSON(stream messages, value any) error {
	return stream.SendMsg(wrapperspb.Bytes(mcp.Encode(value)))
}

func receiveJSON(stream messages, into any) error {
	var message wrapperspb.BytesValue
	if err := stream.RecvMsg(&message); err != nil {
		return err
	}
	return json.Unmarshal(message.GetValue(), into)
}

func bothWays() *grpc.StreamDesc { return &grpc.StreamDesc{ClientStreams: true, ServerStreams: true} }

var errLeaderLost = fault.New(fault.OutcomeUnknown,
	"The broker that runs the plugins was lost during the request. It may have taken effect, so check first.")

// sendOrder first hears from the leader, so that an order is never in doubt for one that was dead or frozen before.
func sendOrder(ctx context.Context, leader *grpc.ClientConn, name string, o order, out any) error {
	streaming, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := leader.NewStream(streaming, bothWays(), "/"+orderService+"/"+name)
	if err != nil || receiveJSON(stream, &reply{}) != nil {
		return errNotLeading
	}
	_ = sendJSON(stream, o) // receiving tells of a failure
	for {
		var r reply
		if err := receiveJSON(stream, &r); err != nil {
			return cmp.Or(context.Cause(ctx), error(errLeaderLost))
		}
		if !r.WantsFile {
			return r.into(out)
		}
		if err := sendFile(stream, o.file); err != nil {
			return err
		}
	}
}

// sendFile fails only to read. The leader's reply says why it took no more.
func sendFile(stream grpc.ClientStream, file io.Reader) error {
	for {
		part := make([]byte, filePart) // gRPC may keep it
		size, err := file.Read(part)
		switch {
		case stream.SendMsg(wrapperspb.Bytes(part[:size])) != nil:
			return nil
		case err == io.EOF: // a wrapped one is a failure
			return stream.CloseSend()
		case err != nil:
			return err
		}
	}
}

func (h *Host) serveOrder(ctx context.Context, stream grpc.ServerStream, name string) error {
	var o order
	if err := cmp.Or(sendJSON(stream, reply{}), receiveJSON(stream, &o)); err != nil {
		return err
	}
	o.file = &orderedFile{stream: stream}
	var result any
	var err error
	switch handle := h.handlerOf(name); {
	case !h.leads():
		err = errNotLeading
	case handle == nil:
		err = fault.New(fault.Unavailable, "The broker that runs the plugins is too old for this. Upgrade them all.")
	default:
		result, err = handle(ctx, o)
	}
	return sendJSON(stream, replyOf(ctx, result, err))
}

// orderedFile asks for an order's file only when it is read, since it cannot be sent twice.
type orderedFile struct {
	stream grpc.ServerStream
	asked  bool
	part   wrapperspb.BytesValue
}

func (f *orderedFile) Read(buffer []byte) (int, error) {
	if !f.asked {
		f.asked = true
		if err := sendJSON(f.stream, reply{WantsFile: true}); err != nil {
			return 0, err
		}
	}
	for len(f.part.Value) == 0 {
		if err := f.stream.RecvMsg(&f.part); err != nil {
			return 0, err
		}
	}
	size := copy(buffer, f.part.Value)
	f.part.Value = f.part.Value[size:]
	return size, nil
}
