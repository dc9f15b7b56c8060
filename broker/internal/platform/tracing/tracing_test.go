package tracing

import (
	"fmt"
	"strings"
	"testing"
)

func TestTheVariablesChooseWhetherAndHowToExport(t *testing.T) {
	const otlp, endpoint = "EXPORTER_OTLP_", "EXPORTER_OTLP_ENDPOINT=http://localhost:4318 "
	const url = " http://localhost:4318/v1/traces"
	for variables, want := range map[string]string{
		"":                                "",
		"SERVICE_NAME=x":                  "",
		endpoint + "SDK_DISABLED=TRUE":    "",
		endpoint + "TRACES_EXPORTER=none": "",
		endpoint:                          "http/protobuf" + url,
		"TRACES_EXPORTER=otlp":            "http/protobuf",
		otlp + "TRACES_ENDPOINT=https://localhost/x":                            "http/protobuf https://localhost/x",
		otlp + "ENDPOINT=localhost:4317 " + otlp + "PROTOCOL=grpc":              "grpc",
		endpoint + otlp + "PROTOCOL=grpc " + otlp + "TRACES_PROTOCOL=HTTP/JSON": "http/json" + url,
		"TRACES_EXPORTER=console,OTLP":                                          "http/protobuf",
		otlp + "ENDPOINT=https://x/y/":                                          "http/protobuf https://x/y/v1/traces",
		"TRACES_EXPORTER=zipkin":                                                "OTEL_TRACES_EXPORTER must be",
		endpoint + otlp + "PROTOCOL=udp":                                        "OTEL_EXPORTER_OTLP_PROTOCOL must be",
		otlp + "ENDPOINT=localhost:4318":                                        "OTEL_EXPORTER_OTLP_ENDPOINT must be",
		otlp + "ENDPOINT=http://me:secret@host:xx":                              "OTEL_EXPORTER_OTLP_ENDPOINT must be",
	} {
		env := map[string]string{}
		for variable := range strings.FieldsSeq(variables) {
			name, value, _ := strings.Cut(variable, "=")
			env["OTEL_"+name] = value
		}
		chosen, err := chooseCollector(func(name string) string { return env[name] })
		got := strings.TrimSpace(chosen.protocol + " " + chosen.url)
		refused := got == "" && want != "" && strings.HasPrefix(fmt.Sprint(err), want)
		if (got != want || err != nil) && !refused || strings.Contains(fmt.Sprint(err), "secret") {
			t.Errorf("%s: got %q and %v, want %q", variables, got, err, want)
		}
	}
}
