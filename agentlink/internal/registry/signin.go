package registry

import (
	"context"
	"time"

	"github.com/nexusd/nexusd/agentlink/internal/oauth"
	"github.com/nexusd/nexusd/internal/fault"
)

// Authorize begins a server's OAuth sign-in, and returns the address that the owner opens.
func (r *Registry) Authorize(ctx context.Context, name, publicURL, nodeID string) (string, time.Time, error) {
	e, err := r.findRunning(name)
	if err != nil {
		return "", time.Time{}, err
	}
	config := r.resolve(e)
	if config.Problem != nil {
		return "", time.Time{}, fault.New(fault.Conflict, "The MCP server %q cannot start: %v.", name, config.Problem)
	}
	if !oauth.Applies(config) {
		return "", time.Time{}, fault.New(fault.InvalidArgument,
			"The MCP server %q cannot use OAuth, which needs an HTTP URL and no Authorization header of its own.", name)
	}
	e.server.AwaitStart(ctx) // its first refusal says where to sign in
	address, expires, err := e.oauth.Begin(ctx, config, publicURL, nodeID)
	if err != nil {
		err = fault.New(fault.ServerUnavailable, "The sign-in to the MCP server %q cannot begin: %v.", name, err)
	}
	return address, expires, err
}

// FinishSignIn gives a provider's answer to the server that waits for it. If none does, accepted is false.
func (r *Registry) FinishSignIn(ctx context.Context, answer oauth.Answer) (accepted bool, err error) {
	for _, e := range r.current.Load().entries {
		if e.oauth == nil || e.server == nil {
			continue
		}
		if accepted, err = e.oauth.Finish(answer); !accepted {
			continue
		}
		r.opts.Upstream.Log.Info().Str("server", e.Name).Bool("signed_in", err == nil).Msg("an OAuth sign-in ended")
		if err == nil {
			_ = e.server.Refresh(ctx) // its state shows how that went
		}
		return true, err
	}
	return false, nil
}

// SignOut forgets a server's OAuth tokens.
func (r *Registry) SignOut(ctx context.Context, name string) (Summary, error) {
	e, err := r.current.Load().find(name)
	if err != nil {
		return Summary{}, err
	}
	if e.oauth == nil {
		return Summary{}, fault.New(fault.InvalidArgument, "The MCP server %q has no URL, and so no sign-in.", name)
	}
	if err := e.oauth.SignOut(); err != nil {
		return Summary{}, r.saveError(err)
	}
	if e.server != nil {
		_ = e.server.Refresh(ctx) // it is expected to fail now
	}
	return e.summary(), nil
}
