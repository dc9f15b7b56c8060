package sdktest

import (
	"context"
	"encoding/json"
	"maps"
	"slices"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/sdk"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// Caller is who makes a call.
type Caller struct {
	// Token is the name of an MCP token. Empty means the owner.
	Token string
	// Credential is instead the secret of one that the tool's plugin has issued.
	Credential string
	ReadOnly   bool
	// Permissions holds PLUGIN.NAME.
	Permissions []string
	// Progress, if set, receives a tool's progress.
	Progress func(done, total float64, message string)
}

// Owner may do everything.
var Owner = Caller{}

func (c Caller) known() hostcore.Caller {
	if c.Token == "" {
		return hostcore.Caller{Kind: protocol.Owner, ID: "local", Name: "owner"}
	}
	return hostcore.Caller{
		Kind: protocol.Token, ID: "token_" + c.Token, Name: c.Token, ReadOnly: c.ReadOnly, Permissions: c.Permissions,
	}
}

// Call calls a tool of any plugin and endpoint. sdk.Code gives an error's code.
func (h *Host) Call(caller Caller, tool string, arguments any) (sdk.Result, error) {
	return h.CallContext(h.t.Context(), caller, tool, arguments)
}

// CallContext is Call with a context that can cancel it.
func (h *Host) CallContext(ctx context.Context, caller Caller, tool string, arguments any) (sdk.Result, error) {
	var result sdk.Result
	encoded, err := json.Marshal(arguments)
	if err != nil {
		return result, err
	}
	var progress func([]byte)
	if caller.Progress != nil {
		progress = func(params []byte) {
			var report struct {
				Progress, Total float64
				Message         string
			}
			if json.Unmarshal(params, &report) == nil {
				caller.Progress(report.Progress, report.Total, report.Message)
			}
		}
	}
	known := caller.known()
	if caller.Credential != "" {
		if known, err = h.credentialCaller(caller.Credential); err != nil {
			return result, err
		}
	}
	raw, err := h.callPlugin(ctx, known, func(t *pb.Tool) bool { return t.GetName() == tool }, encoded, progress)
	if err == nil {
		err = json.Unmarshal(raw, &result)
	}
	return result, err
}

func (h *Host) credentialCaller(secret string) (hostcore.Caller, error) {
	for _, p := range h.all() {
		for _, kind := range p.GetCredentialKinds() {
			if holder, _, err := p.state.Authenticate(kind, secret); err == nil {
				return holder, nil
			}
		}
	}
	return hostcore.Caller{}, fault.New(fault.Unauthorized, "No plugin has issued this credential.")
}

func (h *Host) callPlugin(
	ctx context.Context, caller hostcore.Caller, wanted func(*pb.Tool) bool, arguments []byte, progress func([]byte),
) ([]byte, error) {
	if string(arguments) == "null" {
		arguments = []byte("{}")
	}
	for _, p := range h.all() {
		if i := slices.IndexFunc(p.GetTools(), wanted); i >= 0 {
			return p.CallTool(ctx, caller, p.GetTools()[i].GetName(), arguments, progress)
		}
	}
	return nil, fault.New(fault.UnknownTool, "There is no tool of that name.")
}

func (h *Host) mustFind(plugin string) *installed {
	h.t.Helper()
	p := h.find(plugin)
	if p == nil {
		h.t.Fatalf("no plugin named %q is installed", plugin)
	}
	return p
}

// SharedContext returns a plugin's part of agentdock_context's "shared".
func (h *Host) SharedContext(caller Caller, plugin string) (json.RawMessage, error) {
	return h.mustFind(plugin).SharedContext(h.t.Context(), caller.known())
}

// Configure changes settings as the owner would; nil resets one. It returns what
// the owner then sees, in which a secret shows only whether it is set.
func (h *Host) Configure(plugin string, changes map[string]any) (map[string]json.RawMessage, error) {
	p := h.mustFind(plugin)
	encoded := map[string]json.RawMessage{}
	for name, value := range changes {
		var err error
		if encoded[name], err = json.Marshal(value); err != nil {
			return nil, err
		}
	}
	apply := func(all []byte) error { return p.Configure(h.t.Context(), all) }
	if err := p.state.Configure(p.Declaration, encoded, apply, p.state.KV.Update); err != nil {
		return nil, err
	}
	settings, err := p.state.Settings(p.Declaration)
	shown := maps.Clone(settings.Values)
	for name, set := range settings.Secrets {
		shown[name], _ = json.Marshal(set) // a bool always encodes
	}
	return shown, err
}

// Audited returns what plugins have audited, each as "PLUGIN.ACTION SUBJECT".
func (h *Host) Audited() []string {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Clone(h.audit)
}

// StorageUses counts the reads and writes that have reached a plugin's storage.
func (h *Host) StorageUses(plugin string) int64 {
	return h.mustFind(plugin).state.KV.(*memory).uses.Load()
}
