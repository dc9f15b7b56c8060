package auth

import (
	"context"
	"strings"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/auth"
	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/modelcontextprotocol/go-sdk/oauthex"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// The Go SDK takes a resource's metadata only if it names the very URL that was called, as RFC 9728 demands.
func TestTheGoSDKSignsInAtAURLThatChoosesAList(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	web := b.SignInOwner()
	consent := func(_ context.Context, args *auth.AuthorizationArgs) (*auth.AuthorizationResult, error) {
		answer := web.Submit(strings.TrimPrefix(args.URL, b.URL),
			"decision", "allow", "level", "full", "reach", "all").RedirectQuery()
		return &auth.AuthorizationResult{
			Code: answer.Get("code"), State: answer.Get("state"), Iss: answer.Get("iss"),
		}, nil
	}
	for path, want := range map[string]string{"/mcp?list=compact": "kept short", "/mcp?list=full": "incomplete"} {
		handler := must.Get(auth.NewAuthorizationCodeHandler(&auth.AuthorizationCodeHandlerConfig{
			Client: b.HTTP, AuthorizationCodeFetcher: consent,
			DynamicClientRegistrationConfig: &auth.DynamicClientRegistrationConfig{
				Metadata: &oauthex.ClientRegistrationMetadata{RedirectURIs: []string{testbed.RedirectURI}},
			},
		}))
		session, err := sdk.NewClient(&sdk.Implementation{Name: "test", Version: "1"}, nil).Connect(t.Context(),
			&sdk.StreamableClientTransport{Endpoint: b.URL + path, HTTPClient: b.HTTP, OAuthHandler: handler}, nil)
		if err != nil {
			t.Fatalf("%s: %v", path, err)
		}
		check.Contains(t, session.InitializeResult().Instructions, want)
		must.Do(session.Close())
	}
	check.Contains(t, b.Get("/.well-known/oauth-protected-resource/mcp?list=%22x&y").Body, `"`+b.URL+`/mcp"`)
}
