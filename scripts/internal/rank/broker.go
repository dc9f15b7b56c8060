package main

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/scripts/internal/client"
	"github.com/nexusd/nexusd/scripts/internal/script"
	"github.com/nexusd/nexusd/sdk/vectors"
)

const (
	pollInterval = 500 * time.Millisecond
	// outageTimeout is how long a model may be unavailable before the measurement is given up.
	outageTimeout = 2 * time.Minute
)

func program(ctx context.Context, name string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, script.Path(name), args...)
	cmd.Stderr = os.Stderr
	cmd.Cancel = func() error { return cmd.Process.Signal(os.Interrupt) }
	return cmd
}

// start runs a program until stop, which waits for it.
func start(ctx context.Context, name string, args ...string) (output io.Reader, stop func(), err error) {
	ctx, cancel := context.WithCancel(ctx)
	cmd := program(ctx, name, args...)
	output, err = cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		cancel()
		return nil, nil, err
	}
	return output, func() {
		cancel()
		_ = cmd.Wait() // it was interrupted
	}, nil
}

// broker has what "nexusd demo --json" prints.
type broker struct {
	URL     string `json:"mcp_url"`
	Token   string `json:"token"`
	DataDir string `json:"data_dir"`

	api *client.Client
}

func startBroker(ctx context.Context) (b *broker, stop func(), err error) {
	output, stop, err := start(ctx, "nexusd", "demo", "--json", "--listen", "127.0.0.1:0")
	if err != nil {
		return nil, nil, err
	}
	if err := json.NewDecoder(output).Decode(&b); err != nil {
		stop()
		return nil, nil, fmt.Errorf("the broker did not start: %w", err)
	}
	b.api = client.New(client.Options{Endpoint: strings.TrimSuffix(b.URL, "/mcp"), MCPToken: b.Token})
	return b, stop, nil
}

func (b *broker) command(ctx context.Context, args ...string) ([]byte, error) {
	return program(ctx, "nexusd", append(args, "--data-dir", b.DataDir)...).Output()
}

// configure changes the vector plugin's settings, and waits until everything is embedded.
func (b *broker) configure(ctx context.Context, settings []string) error {
	if settings == nil {
		return nil
	}
	if _, err := b.command(ctx, append([]string{"plugin", "config", "vector"}, settings...)...); err != nil {
		return err
	}
	type source struct {
		vectors.Status
		Refused int
	}
	embedded, progressed := 0, time.Now()
	for {
		var status struct{ Sources []source }
		printed, err := b.command(ctx, "vector", "status", "--json")
		if err := cmp.Or(err, json.Unmarshal(printed, &status)); err != nil {
			return err
		}
		if slices.ContainsFunc(status.Sources, func(s source) bool { return s.Refused > 0 }) {
			return fmt.Errorf("the endpoint refuses some sections: %s", printed)
		}
		at := slices.IndexFunc(status.Sources, func(s source) bool {
			return s.State == vectors.Building || s.State == vectors.Unavailable
		})
		switch {
		case at < 0:
			return nil
		case status.Sources[at].Items != embedded:
			embedded, progressed = status.Sources[at].Items, time.Now()
		case time.Since(progressed) > outageTimeout:
			return fmt.Errorf("embedding does not advance: %s", status.Sources[at].Reason)
		}
		if !clock.Sleep(ctx, 4*pollInterval) {
			return ctx.Err()
		}
	}
}

// callUntilWhole repeats a call while its answer has a note, as it does when a model was too slow for it. So a busy
// machine changes no figure.
func callUntilWhole[T any](
	ctx context.Context, b *broker, tool string, arguments map[string]any, note func(T) string,
) (T, error) {
	for started := time.Now(); ; {
		var answer T
		result := b.api.Call(ctx, tool, string(mcp.Encode(arguments)))
		if err := cmp.Or(result.Err(), json.Unmarshal(result.Structured, &answer)); err != nil || note(answer) == "" {
			return answer, err
		}
		if time.Since(started) > outageTimeout || !clock.Sleep(ctx, pollInterval) {
			return answer, fmt.Errorf("%s keeps answering: %s", tool, note(answer))
		}
	}
}
