package sdk

import (
	"context"
	"net/http"
	"net/url"

	"google.golang.org/grpc"

	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

type httpStream = grpc.BidiStreamingServer[pb.HttpRequest, pb.HttpResponse]

func (s *server) ServeHttp(stream httpStream) error { //nolint:revive // the generated name
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	head := first.GetHead()
	return s.serve(stream.Context(), call{caller: head.GetCaller()}, func(ctx context.Context) error {
		target, err := url.ParseRequestURI(string(head.GetTarget()))
		if err != nil {
			return err
		}
		public, err := url.Parse(PublicURL(ctx))
		if err != nil {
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
