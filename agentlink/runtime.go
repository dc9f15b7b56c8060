package agentlink

import (
	"runtime"
	"strings"

	"github.com/nexusd/nexusd/agentlink/fault"
	"github.com/nexusd/nexusd/agentlink/mcp"
)

// serveRuntime answers the part of AgentDock's runtime API that applies to agentlink.
func (a *agent) serveRuntime(request string) (mcp.Raw, error) {
	switch route, _, _ := strings.Cut(request, "?"); route {
	case "GET /internal/runtime/status":
		return mcp.Encode(map[string]string{"service": "agentlink", "version": a.version, "os": runtime.GOOS, "arch": runtime.GOARCH}), nil
	case "GET /internal/runtime/mcp":
		servers := []map[string]any{}
		for _, server := range a.servers {
			state := server.State()
			servers = append(servers, map[string]any{"name": state.Name, "status": state.Status, "tool_count": len(state.Tools), "last_error": state.Error})
		}
		return mcp.Encode(map[string]any{"servers": servers, "count": len(servers)}), nil
	}
	return nil, fault.New(fault.NotFound, "agentlink answers only GET /internal/runtime/status and GET /internal/runtime/mcp.")
}
