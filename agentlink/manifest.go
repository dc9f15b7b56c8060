package agentlink

import (
	"cmp"
	"fmt"
	"runtime"
	"slices"
	"time"

	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// flushTimeout ends the wait for a link that is away. Its hello will carry the manifest.
const flushTimeout = time.Second

// flushManifest puts the tools on the link ahead of the answer to the request that changed them.
func (a *agent) flushManifest() {
	sent := make(chan struct{})
	select {
	case a.flush <- sent:
		<-sent
	case <-time.After(flushTimeout):
	}
}

// manifest encodes what the node offers now. If that is too much for the link,
// the largest servers give way, and say so.
func (a *agent) manifest() mcp.Raw {
	manifest := wire.Manifest{Version: a.version, OS: runtime.GOOS, Arch: runtime.GOARCH}
	if len(a.builtin.definitions) > 0 {
		manifest.Servers = append(manifest.Servers, a.builtin.state())
	}
	manifest.Servers = append(manifest.Servers, a.servers.Offered()...)
	encoded := mcp.Encode(manifest)
	for range manifest.Servers {
		if len(encoded) <= wire.MaxManifest {
			break
		}
		largest := slices.MaxFunc(manifest.Servers, func(x, y wire.Server) int {
			return cmp.Compare(len(mcp.Encode(x)), len(mcp.Encode(y)))
		}).Name
		i := slices.IndexFunc(manifest.Servers, func(s wire.Server) bool { return s.Name == largest })
		manifest.Servers[i] = wire.Server{
			Name: largest, Status: wire.ServerFailed, Tools: []mcp.Raw{},
			Error: fmt.Sprintf("the node's tool definitions together are over %d MiB", wire.MaxManifest>>20),
		}
		encoded = mcp.Encode(manifest)
	}
	return encoded
}
