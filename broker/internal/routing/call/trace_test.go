package call_test

import (
	"fmt"
	"testing"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
)

func TestASpanNamesTheUserAndNoPrivateCredential(t *testing.T) {
	s, spans := newSetup(t), tracetest.NewSpanRecorder()
	s.Tracer = sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans)).Tracer("")
	agent := s.Token(authz.ScopeSpec{})
	agent.Name, agent.PrivateName = "her-agent", true
	check.Equal(t, "the outcome", <-s.start(t.Context(), agent, "plugin"), "")
	var attributes string
	for _, span := range spans.Ended() {
		for _, attribute := range span.Attributes() {
			attributes += fmt.Sprintf("%s=%s ", attribute.Key, attribute.Value.AsString())
		}
	}
	check.Contains(t, attributes, "nexusd.user.id="+authz.FirstUser, "nexusd.credential.name="+authn.HiddenName)
	check.Lacks(t, attributes, agent.Name)
}
