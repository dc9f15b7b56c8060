//go:build linux

package servers

import (
	"context"
	"net"
	"slices"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/loopback"
	"github.com/nexusd/nexusd/scripts/internal/proc"
)

// Start returns the config entry of each server, by name. It starts, in group, a new copy of each server that
// listens on a port, and waits for it. A stdio server is left for its client to start.
func Start(ctx context.Context, group *proc.Group, servers []Server) (map[string]Entry, error) {
	entries := map[string]Entry{}
	for _, server := range servers {
		entry := Entry{Command: server.Argv[0], Args: server.Argv[1:], Env: server.Env}
		if server.Transport != Stdio {
			address, err := server.listen(ctx, group)
			if err != nil {
				return nil, err
			}
			entry = map[Transport]Entry{
				HTTP:    {URL: "http://" + address + "/mcp"},
				SSE:     {URL: "http://" + address + "/sse", Type: "sse"},
				BareSSE: {URL: "http://" + address + "/sse"},
			}[server.Transport]
		}
		entries[server.Name] = entry
	}
	return entries, nil
}

func (s Server) listen(ctx context.Context, group *proc.Group) (address string, err error) {
	if address, err = loopback.FreeAddress(); err != nil {
		return "", err
	}
	_, port, _ := net.SplitHostPort(address) // it came from a listener
	spec := proc.Spec{
		Name:  s.Name,
		Argv:  append(slices.Clone(s.Argv), port),
		Enter: func(start func() error) error { return start() },
	}
	for name, value := range s.Env {
		spec.Env = append(spec.Env, name+"="+value)
	}
	if _, err := group.Start(spec); err != nil {
		return "", err
	}
	return address, group.Await(ctx, s.Name, time.Minute, func() error {
		conn, err := net.Dial("tcp", address)
		if err != nil {
			return err
		}
		return conn.Close()
	})
}
