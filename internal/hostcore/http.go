package hostcore

import (
	"context"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/nexusd/nexusd/internal/fault"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// AuthenticateRoute returns who presents secret at a route, and a context that ends when their credential does.
// authenticateHost handles the audiences that only the host knows: people and nodes. AdmitRoute comes next.
func (s *State) AuthenticateRoute(
	route *Route, secret string, authenticateHost func(audience string) (Caller, bool),
) (Caller, context.Context, error) {
	for _, audience := range route.Callers {
		if kind, ours := strings.CutPrefix(audience, protocol.Credential+":"); ours {
			if caller, valid, err := s.Authenticate(kind, secret); err == nil {
				return caller, valid, nil
			}
		} else if caller, ok := authenticateHost(audience); ok {
			if route.isPublic() && (caller.Barred || caller.Kind == protocol.Member && !route.isForMembers()) {
				continue // a credential must not close what is open to anyone
			}
			return caller, context.Background(), nil
		}
	}
	if route.isPublic() {
		return Caller{Kind: protocol.Public, Name: protocol.Public}, context.Background(), nil
	}
	return Caller{}, nil, fault.New(fault.Unauthorized,
		"This route needs a bearer token of: %s.", strings.Join(route.Callers, ", "))
}

func (r *Route) isPublic() bool { return slices.Contains(r.Callers, protocol.Public) }

func (r *Route) isForMembers() bool { return slices.Contains(r.Callers, protocol.Member) }

// AdmitRoute refuses an authenticated caller whose user may not make this request. A node, and a client of an
// endpoint, also read with POST, so for them it is left to storage to refuse a write.
func (d *Declaration) AdmitRoute(caller Caller, route *Route, method string) error {
	reads := method == http.MethodGet || method == http.MethodHead || route.ReadersPost
	return d.admit(caller, route.isForMembers(), !reads && caller.Kind != protocol.Node && route.Endpoint == "")
}

// Headers that carry a credential, or that belong to one hop.
var (
	hopHeaders      = []string{"Connection", "Keep-Alive", "Te", "Trailer", "Transfer-Encoding", "Upgrade"}
	withheldHeaders = append([]string{
		"Authorization", "Proxy-Authorization", "Cookie", "X-Csrf-Token", "Forwarded", "X-Forwarded-For",
		"X-Forwarded-Host",
	}, hopHeaders...)
)

func without(headers []*pb.Header, names []string) []*pb.Header {
	return slices.DeleteFunc(headers, func(h *pb.Header) bool {
		return slices.Contains(names, http.CanonicalHeaderKey(h.GetName()))
	})
}

type httpStream = grpc.BidiStreamingClient[pb.HttpRequest, pb.HttpResponse]

// Relay passes a request to the plugin, and each part of its answer to send, which must write and flush. An error comes
// only while the request can still be answered; a later failure aborts the response.
func (in *Instance) Relay(w http.ResponseWriter, r *http.Request, caller Caller, send func([]byte) error) error {
	ctx, fail := context.WithCancelCause(r.Context())
	defer fail(nil)
	started := false
	err := in.withHandle(ctx, caller, func(ctx context.Context, described *pb.Caller) error {
		ctx, closeStream := context.WithCancel(ctx)
		defer closeStream()
		stream, err := in.client.ServeHttp(ctx)
		if err != nil {
			return err
		}
		// If a Send fails, Recv says why.
		_ = stream.Send(&pb.HttpRequest{Head: &pb.HttpRequest_Head{
			Caller: described, Method: r.Method, Target: []byte(r.URL.RequestURI()), RemoteAddress: r.RemoteAddr,
			Headers: without(protocol.Headers(r.Header), withheldHeaders), ContentLength: r.ContentLength,
		}})
		beforeHead, stopBody := sendBody(w, r, stream, fail)
		defer func() {
			closeStream() // first, in case the body waits for the plugin to read it
			stopBody()
		}()
		for {
			part, err := stream.Recv()
			switch {
			case errors.Is(err, io.EOF) && started:
				return nil
			case err != nil:
				return err
			case !started:
				beforeHead()
				if err := writeHead(w, part); err != nil {
					return err
				}
				started = true
			}
			if err := send(part.GetBody()); err != nil && !errors.Is(err, http.ErrBodyNotAllowed) {
				return err
			}
		}
	})
	if err != nil && started {
		panic(http.ErrAbortHandler) // so that a cut body cannot pass for a whole one
	}
	return err
}

func writeHead(w http.ResponseWriter, first *pb.HttpResponse) error {
	if first.GetStatus() < http.StatusOK || first.GetStatus() > 599 {
		return fault.New(fault.InvalidResult, "The plugin answered with the status %d.", first.GetStatus())
	}
	if proto.Size(first)-len(first.GetBody()) > http.DefaultMaxHeaderBytes {
		return fault.New(fault.InvalidResult, "The plugin answered with over 1 MiB of headers.")
	}
	protocol.AddHeaders(w.Header(), without(first.GetHeaders(), hopHeaders))
	// A sign-in counts on this origin.
	w.Header().Del("Set-Cookie")
	if w.Header().Get("Content-Security-Policy") == "" {
		w.Header().Set("Content-Security-Policy", "sandbox")
	}
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Header().Set("X-Accel-Buffering", "no")
	if w.Header().Get("Content-Type") == "" { // guessing could turn a user's text into a page
		w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	}
	w.WriteHeader(int(first.GetStatus()))
	return nil
}

// A client must send each bodyStep of a body within bodyTimeout, so that a trickle cannot keep its reservation.
const (
	bodyStep    = 64 << 10
	bodyTimeout = time.Minute
)

// upload streams a request's body to the plugin, beside the answer.
type upload struct {
	control *http.ResponseController

	mu       sync.Mutex
	finished bool // no further read may wait
}

// sendBody starts an upload, which runs until stop is called. Call beforeHead before writing the answer's head.
func sendBody(
	w http.ResponseWriter, r *http.Request, stream httpStream, fail context.CancelCauseFunc,
) (beforeHead, stop func()) {
	if r.ContentLength == 0 {
		_ = stream.CloseSend()
		return func() {}, func() {}
	}
	u := &upload{control: http.NewResponseController(w)}
	_ = u.control.EnableFullDuplex() // HTTP/2 always is
	var copying sync.WaitGroup
	copying.Go(func() {
		err := u.copy(r.Body, stream)
		if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
			fail(fault.New(fault.RequestTooLarge, "The request's body is over the broker's limit."))
		} else if err != nil {
			fail(fault.New(fault.InvalidArgument, "The request's body did not arrive whole."))
		}
	})
	// Cutting an upload off leaves an HTTP/1 connection unfit for another request.
	beforeHead = func() {
		u.mu.Lock()
		defer u.mu.Unlock()
		if !u.finished && r.ProtoMajor == 1 {
			w.Header().Set("Connection", "close")
		}
	}
	return beforeHead, func() {
		beforeHead() // for an error, which is yet to be answered
		u.setDeadline(time.Now(), true)
		copying.Wait()
	}
}

// setDeadline does nothing, and returns false, once the last deadline is set.
func (u *upload) setDeadline(deadline time.Time, last bool) bool {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.finished {
		return false
	}
	u.finished = last
	_ = u.control.SetReadDeadline(deadline) // Read reports a dead connection
	return true
}

func (u *upload) copy(body io.Reader, stream httpStream) error {
	due := bodyStep
	deadline := time.Now().Add(bodyTimeout)
	for u.setDeadline(deadline, false) {
		part := make([]byte, protocol.BodyPart) // gRPC may keep it
		n, err := body.Read(part)
		read := time.Now()
		switch {
		case err != nil && !u.setDeadline(time.Time{}, true):
			return nil // the plugin has answered
		case err != nil && !errors.Is(err, io.EOF):
			return err
		case stream.Send(&pb.HttpRequest{Body: part[:n]}) != nil:
			return nil // likewise
		case err != nil:
			return stream.CloseSend()
		}
		deadline = deadline.Add(time.Since(read)) // a slow plugin is not the client's fault
		due -= n
		if due <= 0 {
			due = bodyStep
			deadline = time.Now().Add(bodyTimeout)
		}
	}
	return nil
}
