// Package tracing sets OpenTelemetry's exporter up from the standard OTEL_ variables.
package tracing

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/url"
	"os"
	"slices"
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

	grpcProtocol     = "grpc"
	protobufProtocol = "http/protobuf"
	jsonProtocol     = "http/json"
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
	chosen, err := chooseCollector(os.Getenv)
	if chosen.protocol == "" {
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
		log.Error().Err(err).Msg("a part of OTEL_RESOURCE_ATTRIBUTES is wrong, and is ignored")
	}
	exporter, err := chosen.exporter(ctx)
	if err != nil {
		return nil, err
	}
	log.Info().Str("protocol", chosen.protocol).Msg("exporting traces")
	// The batcher drops spans when its queue is full, so no call waits for the collector.
	return sdktrace.NewTracerProvider(sdktrace.WithResource(service), sdktrace.WithBatcher(exporter)), nil
}

// collector is where spans go. The zero collector means no traces.
type collector struct {
	protocol string
	// url is empty unless the endpoint is an HTTP URL. The exporters read it too, but let OTEL_EXPORTER_OTLP_INSECURE
	// override its scheme, against the specification, and would then send secret headers without TLS.
	url string
}

// chooseCollector reads the variables that the Go SDK leaves to its user.
func chooseCollector(getenv func(string) string) (collector, error) {
	get := func(name string) string { return strings.TrimSpace(getenv("OTEL_" + name)) }
	exporter, exact := strings.ToLower(get("TRACES_EXPORTER")), get("EXPORTER_OTLP_TRACES_ENDPOINT")
	endpoint := cmp.Or(exact, get("EXPORTER_OTLP_ENDPOINT"))
	protocol := strings.ToLower(
		cmp.Or(get("EXPORTER_OTLP_TRACES_PROTOCOL"), get("EXPORTER_OTLP_PROTOCOL"), protobufProtocol))
	address, err := url.Parse(endpoint)
	isHTTP := err == nil && address.Host != "" && (address.Scheme == "http" || address.Scheme == "https")
	switch {
	case strings.EqualFold(get("SDK_DISABLED"), "true"), exporter == "none", exporter == "" && endpoint == "":
		return collector{}, nil
	case exporter != "" && !slices.Contains(strings.Split(strings.ReplaceAll(exporter, " ", ""), ","), "otlp"):
		return collector{}, fmt.Errorf("OTEL_TRACES_EXPORTER must be otlp or none, not %.40q", exporter)
	case protocol != grpcProtocol && protocol != protobufProtocol && protocol != jsonProtocol:
		return collector{}, fmt.Errorf(
			"OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf, http/json or grpc, not %.40q", protocol)
	case err != nil, endpoint != "" && !isHTTP && protocol != grpcProtocol: // not quoted, since it may hold a password
		return collector{}, errors.New(
			"OTEL_EXPORTER_OTLP_ENDPOINT must be a URL such as http://localhost:4318, or with port 4317 for grpc")
	case !isHTTP:
		return collector{protocol: protocol}, nil
	case exact == "":
		address = address.JoinPath("v1/traces") // gRPC takes only the scheme and the host
	}
	return collector{protocol, address.String()}, nil
}

// exporter does not connect yet.
func (c collector) exporter(ctx context.Context) (sdktrace.SpanExporter, error) {
	var overGRPC []otlptracegrpc.Option
	var overHTTP []otlptracehttp.Option
	if c.url != "" {
		overGRPC = append(overGRPC, otlptracegrpc.WithEndpointURL(c.url))
		overHTTP = append(overHTTP, otlptracehttp.WithEndpointURL(c.url))
	}
	switch c.protocol {
	case grpcProtocol:
		return otlptracegrpc.New(ctx, overGRPC...)
	case jsonProtocol:
		overHTTP = append(overHTTP, otlptracehttp.WithEncoding(otlptracehttp.EncodingJSON))
	}
	return otlptracehttp.New(ctx, overHTTP...)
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
