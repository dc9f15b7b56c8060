package mock

import (
	"context"
	"encoding/hex"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"

	collector "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	otlp "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/nexusd/nexusd/broker/internal/testbed/check"
)

// Collector receives spans by OTLP, over HTTP and gRPC at one URL.
type Collector struct {
	collector.UnimplementedTraceServiceServer
	URL string
	// Received has each request's headers, and its body as text.
	Received check.Transcript

	t     *testing.T
	mu    sync.Mutex
	spans []Span
}

// Span is one that a Collector has received.
type Span struct{ *otlp.Span }

// NewCollector starts a Collector, which stops when the test ends.
func NewCollector(t *testing.T) *Collector {
	c := &Collector{t: t}
	overGRPC := grpc.NewServer()
	collector.RegisterTraceServiceServer(overGRPC, c)
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintln(&c.Received, r.URL.Path, r.Header)
		if r.URL.Path != "/v1/traces" {
			overGRPC.ServeHTTP(w, r)
			return
		}
		var request collector.ExportTraceServiceRequest
		if body, err := io.ReadAll(r.Body); err != nil || proto.Unmarshal(body, &request) != nil {
			w.WriteHeader(http.StatusBadRequest)
			return
		}
		_, _ = c.Export(r.Context(), &request) // it never fails
	}))
	server.Config.Protocols = &http.Protocols{}
	server.Config.Protocols.SetHTTP1(true)
	server.Config.Protocols.SetUnencryptedHTTP2(true)
	server.Start()
	t.Cleanup(server.Close)
	t.Cleanup(overGRPC.Stop)
	c.URL = server.URL
	return c
}

// Export implements OTLP's service.
func (c *Collector) Export(
	_ context.Context, request *collector.ExportTraceServiceRequest,
) (*collector.ExportTraceServiceResponse, error) {
	fmt.Fprintln(&c.Received, request)
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, resource := range request.GetResourceSpans() {
		for _, scope := range resource.GetScopeSpans() {
			for _, span := range scope.GetSpans() {
				c.spans = append(c.spans, Span{span})
			}
		}
	}
	return &collector.ExportTraceServiceResponse{}, nil
}

// Trace is the spans of one trace.
type Trace []Span

// Trace returns what has arrived of the trace that traceparent names.
func (c *Collector) Trace(traceparent string) Trace {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(c.spans), func(s Span) bool {
		return !strings.Contains(traceparent, hex.EncodeToString(s.GetTraceId()))
	})
}

// Await waits until the spans below traceparent have this shape, such as "a(b, c(d))". Siblings are sorted by name.
func (c *Collector) Await(traceparent, shape string) (trace Trace) {
	c.t.Helper()
	defer func() {
		if c.t.Failed() {
			c.t.Log("the trace is", trace.below(traceparent))
		}
	}()
	check.Eventually(c.t, "the trace "+shape, func() bool {
		trace = c.Trace(traceparent)
		return trace.below(traceparent) == shape
	})
	return trace
}

func (t Trace) below(traceparent string) string {
	var children []string
	for _, span := range t {
		if !strings.Contains(traceparent, fmt.Sprintf("-%x-", span.GetParentSpanId())) {
			continue
		}
		children = append(children, strings.TrimSuffix(span.GetName()+"("+t.below(span.Traceparent())+")", "()"))
	}
	slices.Sort(children)
	return strings.Join(children, ", ")
}

// Find returns the last span of this name to have ended.
func (t Trace) Find(name string) Span {
	for _, span := range slices.Backward(t) {
		if span.GetName() == name {
			return span
		}
	}
	return Span{}
}

// Traceparent is what the span's children are given.
func (s Span) Traceparent() string { return fmt.Sprintf("00-%x-%x-01", s.GetTraceId(), s.GetSpanId()) }

// Describe returns the span's kind, its status and its attributes, each as KEY=VALUE and a space.
func (s Span) Describe() string {
	var text strings.Builder
	fmt.Fprint(&text, s.GetKind(), " ", s.GetStatus().GetCode(), " ")
	for _, attribute := range s.GetAttributes() {
		fmt.Fprintf(&text, "%s=%s ", attribute.GetKey(), attribute.GetValue().GetStringValue())
	}
	return text.String()
}
