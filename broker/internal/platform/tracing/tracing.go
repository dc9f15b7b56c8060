// Package tracing sets OpenTelemetry's exporter up from the standard OTEL_ variables.
package tracing

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/url"
	"os"
	"strings"
	"time"

	"github.com/go-logr/logr"
	"github.com/rs/zerolog"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	semconv "go.opentelemetry.io/otel/semconv/v1.41.0"
	"go.opentelemetry.io/otel/trace"
)

const (
	// flushTimeout is how long a collector that does not answer can delay a stop.
	flushTimeout = 2 * time.Second
	grpcProtocol = "grpc"
)

// Start returns nil unless the variables ask for traces. As OpenTelemetry specifies, wrong ones are logged and stop
// nothing. stop exports the spans that are left.
//
// The provider is not made the global one, since libraries would then add spans whose contents we do not control.
func Start(version string, log zerolog.Logger) (_ trace.TracerProvider, stop func()) {
	provider, err := newProvider(version, log)
	if err != nil {
		log.Error().Err(err).Msg("traces are off")
	}
	if provider == nil {
		return nil, func() {}
	}
	return provider, func() {
		ctx, cancel := context.WithTimeout(context.Background(), flushTimeout)
		defer cancel()
		if err := provider.Shutdown(ctx); err != nil {
			log.Warn().Err(err).Msg("the last spans were not exported")
		}
	}
}

func newProvider(version string, log zerolog.Logger) (*sdktrace.TracerProvider, error) {
	protocol, err := chooseProtocol(os.Getenv)
	if protocol == "" {
		return nil, err
	}
	otel.SetLogger(logr.New(settingsLog{log}))
	rarely := log.Sample(&zerolog.BurstSampler{Burst: 1, Period: time.Minute})
	otel.SetErrorHandler(otel.ErrorHandlerFunc(func(err error) {
		rarely.Warn().Str("error", fmt.Sprintf("%.300s", err)).Msg("OpenTelemetry has failed; spans may be lost")
	}))

	ctx := context.Background()
	service, err := resource.New(ctx, resource.WithTelemetrySDK(),
		resource.WithAttributes(semconv.ServiceName("nexusd"), semconv.ServiceVersion(version)), resource.WithFromEnv())
	if err != nil {
		return nil, fmt.Errorf("OTEL_RESOURCE_ATTRIBUTES: %w", err)
	}
	var exporter sdktrace.SpanExporter // neither kind connects yet
	if protocol == grpcProtocol {
		exporter, err = otlptracegrpc.New(ctx)
	} else {
		exporter, err = otlptracehttp.New(ctx)
	}
	if err != nil {
		return nil, err
	}
	log.Info().Str("protocol", protocol).Msg("exporting traces")
	// The batcher drops spans when its queue is full, so no call waits for the collector.
	return sdktrace.NewTracerProvider(sdktrace.WithResource(service), sdktrace.WithBatcher(exporter)), nil
}

// chooseProtocol reads the variables that the Go SDK leaves to its user. It returns "" for no traces.
func chooseProtocol(getenv func(string) string) (string, error) {
	setting := func(name string) string {
		return strings.TrimSpace(cmp.Or(getenv("OTEL_EXPORTER_OTLP_TRACES_"+name), getenv("OTEL_EXPORTER_OTLP_"+name)))
	}
	exporter, endpoint := strings.ToLower(strings.TrimSpace(getenv("OTEL_TRACES_EXPORTER"))), setting("ENDPOINT")
	protocol := cmp.Or(setting("PROTOCOL"), "http/protobuf")
	address, err := url.Parse(endpoint)
	isHTTP := err == nil && address.Host != "" && (address.Scheme == "http" || address.Scheme == "https")
	switch {
	case strings.EqualFold(getenv("OTEL_SDK_DISABLED"), "true"), exporter == "none", exporter == "" && endpoint == "":
		return "", nil
	case exporter != "" && exporter != "otlp":
		return "", fmt.Errorf("OTEL_TRACES_EXPORTER must be otlp or none, not %.40q", exporter)
	case protocol != grpcProtocol && protocol != "http/protobuf" && protocol != "http/json":
		return "", fmt.Errorf("OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf, http/json or grpc, not %.40q",
			protocol)
	case err != nil, endpoint != "" && !isHTTP && protocol != grpcProtocol: // not quoted, since it may hold a password
		return "", errors.New("OTEL_EXPORTER_OTLP_ENDPOINT must be a URL such as http://localhost:4318")
	}
	return protocol, nil
}

// settingsLog takes the SDK's complaints about variables. It leaves out their details, which quote secret headers.
type settingsLog struct{ log zerolog.Logger }

func (l settingsLog) Error(_ error, step string, _ ...any) {
	l.log.Error().Str("step", step).Msg("an OTEL_ variable is wrong, and is ignored")
}

func (settingsLog) Init(logr.RuntimeInfo)            {}
func (settingsLog) Enabled(int) bool                 { return false }
func (settingsLog) Info(int, string, ...any)         {}
func (l settingsLog) WithValues(...any) logr.LogSink { return l }
func (l settingsLog) WithName(string) logr.LogSink   { return l }
