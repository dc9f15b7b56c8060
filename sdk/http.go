package sdk

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/url"
	"sort"
	"strings"

	"google.golang.org/grpc"

	"github.com/nexusd/nexusd/internal/fault"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// JSON returns a route's handler that reads In from the body, if there is one, and
// answers with Out, or as WriteError does.
func JSON[In, Out any](handler func(context.Context, In) (Out, error)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var out Out
		in, err := readJSON[In](r)
		if err == nil {
			out, err = handler(r.Context(), in)
		}
		if err != nil {
			WriteError(w, err)
			return
		}
		writeJSON(w, http.StatusOK, &out)
	})
}

func readJSON[In any](r *http.Request) (in In, err error) {
	if err := json.NewDecoder(r.Body).Decode(&in); err != nil && !errors.Is(err, io.EOF) {
		return in, Invalidf(
			"The request's JSON is not what this route takes: %s.", strings.TrimPrefix(err.Error(), "json: "))
	}
	// An answer before the end of a chunked body closes the connection, and its client may then never read it.
	if _, err := io.Copy(io.Discard, r.Body); err != nil {
		return in, Invalidf("The request's body did not arrive whole.")
	}
	return in, nil
}

// Status returns the HTTP status for err, as the broker's own routes do. A code of the plugin's own gets 400.
func Status(err error) int { return cmp.Or(fault.Status(fault.Code(Code(err))), http.StatusBadRequest) }

// WriteError answers in the form of the broker's own failures.
func WriteError(w http.ResponseWriter, err error) { writeError(w, Status(err), err) }

func writeError(w http.ResponseWriter, status int, err error) {
	writeJSON(w, status,
		map[string]any{"ok": false, "error": map[string]string{"code": Code(err), "message": Message(err)}})
}

func writeJSON(w http.ResponseWriter, status int, value any) {
	body, err := marshal(value)
	if err != nil {
		WriteError(w, err)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Cache-Control", "no-store")
	w.WriteHeader(status)
	_, _ = w.Write(append(body, '\n')) // the client has left
}

// maxCallbackAnswer is the most that an AgentDock node reads of an answer.
const maxCallbackAnswer = 2 << 20

var errTooLargeForNode = Errorf(fault.ResultTooLarge,
	"The answer is over the %d MiB that an AgentDock node reads. Use the broker's own tool on /mcp instead.",
	maxCallbackAnswer>>20)

// Callback is JSON for a route of AgentDockNodes. statuses gives the HTTP status of the
// plugin's own codes. An answer that the node could not read whole becomes an error.
func Callback[In any](statuses map[string]int, handler func(*http.Request, In) (any, error)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var out any
		in, err := readJSON[In](r)
		if err == nil {
			out, err = handler(r, in)
		}
		switch {
		case err != nil:
			writeError(w, cmp.Or(statuses[Code(err)], Status(err)), err)
		case !FitsNode(out):
			// The node asked for too much, and a status of 5xx would invite it to ask again.
			writeError(w, cmp.Or(statuses[fault.ResultTooLarge], http.StatusBadRequest), errTooLargeForNode)
		default:
			writeJSON(w, http.StatusOK, out)
		}
	})
}

// FitsNode reports whether an AgentDock node can read answer whole.
func FitsNode(answer any) bool {
	body, _ := marshal(answer) // writing it reports the error
	return len(body) < maxCallbackAnswer
}

// CutForNode returns answer(n) for the largest n, up to limit, that FitsNode.
func CutForNode(limit int, answer func(n int) any) any {
	if whole := answer(limit); FitsNode(whole) {
		return whole
	}
	return answer(sort.Search(limit, func(n int) bool { return !FitsNode(answer(n + 1)) }))
}

// RequireOfNode refuses a node that lacks one of this plugin's permissions, and tells it
// the command that grants it. act completes "This node may not". All other callers pass.
func RequireOfNode(ctx context.Context, permission, act string) error {
	caller := CallerOf(ctx)
	if caller.Kind != NodeCaller || caller.Has(permission) {
		return nil
	}
	// The id, because a node chooses its own name, and this is pasted into a shell.
	return Errorf(Forbidden,
		"This node may not %s. That can be allowed, on the broker, with: nexusd node allow %s %s.%s",
		act, caller.ID, callOf(ctx).server.plugin.manifest.GetName(), permission)
}

type httpStream = grpc.BidiStreamingServer[pb.HttpRequest, pb.HttpResponse]

func (s *server) ServeHttp(stream httpStream) error { //nolint:revive // the generated name
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	head := first.GetHead()
	return s.serve(stream.Context(), call{caller: head.GetCaller()}, func(ctx context.Context) error {
		target, errTarget := url.ParseRequestURI(string(head.GetTarget()))
		public, errPublic := url.Parse(PublicURL(ctx))
		if err := cmp.Or(errTarget, errPublic); err != nil {
			return err
		}
		r := &http.Request{
			Method: head.GetMethod(), URL: target, RequestURI: string(head.GetTarget()), Host: public.Host,
			Proto: "HTTP/1.1", ProtoMajor: 1, ProtoMinor: 1, Header: http.Header{}, RemoteAddr: head.GetRemoteAddress(),
			ContentLength: head.GetContentLength(), Body: &requestBody{stream, first.GetBody()},
		}
		protocol.AddHeaders(r.Header, head.GetHeaders())
		w := &responseWriter{stream: stream, header: http.Header{}}
		s.plugin.routes.ServeHTTP(w, r.WithContext(ctx))
		return w.FlushError()
	})
}

type requestBody struct {
	stream httpStream
	unread []byte
}

func (b *requestBody) Read(p []byte) (int, error) {
	for len(b.unread) == 0 {
		part, err := b.stream.Recv()
		if err != nil {
			return 0, err
		}
		b.unread = part.GetBody()
	}
	n := copy(p, b.unread)
	b.unread = b.unread[n:]
	return n, nil
}

func (*requestBody) Close() error { return nil }

// responseWriter holds back up to one part of the body, as net/http's does.
type responseWriter struct {
	stream  httpStream
	header  http.Header
	started bool
	next    *pb.HttpResponse // what has not been sent, or nil
}

func (w *responseWriter) Header() http.Header { return w.header }

func (w *responseWriter) WriteHeader(status int) {
	if !w.started && status >= http.StatusOK {
		w.started = true
		w.next = &pb.HttpResponse{Status: uint32(status), Headers: protocol.Headers(w.header)}
	}
}

func (w *responseWriter) Write(p []byte) (written int, err error) {
	w.WriteHeader(http.StatusOK)
	for written < len(p) && err == nil {
		if w.next == nil {
			w.next = &pb.HttpResponse{}
		}
		n := min(len(p)-written, protocol.BodyPart-len(w.next.Body))
		w.next.Body = append(w.next.Body, p[written:written+n]...)
		written += n
		if len(w.next.Body) == protocol.BodyPart {
			err = w.FlushError()
		}
	}
	return written, err
}

// FlushError serves http.ResponseController.
func (w *responseWriter) FlushError() error {
	w.WriteHeader(http.StatusOK)
	next := w.next
	w.next = nil
	if next == nil {
		return nil
	}
	return w.stream.Send(next)
}

// Flush implements http.Flusher.
func (w *responseWriter) Flush() { _ = w.FlushError() }
