//go:build browser

package sso

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/modelcontextprotocol/go-sdk/auth"
	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/modelcontextprotocol/go-sdk/oauthex"
	"github.com/pquerna/otp/totp"

	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/browser"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/idp"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// through presses a button that leads to the provider, and signs in there.
func through(tab browser.Tab, button string, provider *idp.Provider, person idp.Person) {
	tab.T.Helper()
	provider.Set(person)
	tab.Press(button)
	tab.Press("Continue")
}

const signInButton = "Sign in with localhost"

func TestAClientIsAllowedThroughTheProviderInABrowser(t *testing.T) {
	t.Parallel()
	provider, tab := idp.New(t), browser.NewTab(t)
	d := testbed.NewDaemon(t, variables(provider)...)
	answers := make(chan url.Values, 9)
	callback := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		answers <- r.URL.Query()
		fmt.Fprint(w, "Connected")
	}))
	defer callback.Close()
	handler := must.Get(auth.NewAuthorizationCodeHandler(&auth.AuthorizationCodeHandlerConfig{
		Client: d.HTTP, DynamicClientRegistrationConfig: &auth.DynamicClientRegistrationConfig{
			Metadata: &oauthex.ClientRegistrationMetadata{ClientName: "Go SDK", RedirectURIs: []string{callback.URL}},
		},
		AuthorizationCodeFetcher: func(
			_ context.Context, args *auth.AuthorizationArgs,
		) (*auth.AuthorizationResult, error) {
			tab.Open(args.URL)
			tab.Shows("A client asks for access", signInButton)
			through(tab, signInButton, provider, idp.Named("ana"))
			tab.Shows("Single sign-on did not work", "in no group")
			tab.Press("Go back")
			through(tab, signInButton, provider, idp.Named("ana", "admins"))
			tab.Await("Go SDK", "ana")
			tab.Press("Allow")
			answer := check.Receive(t, answers)
			return &auth.AuthorizationResult{
				Code: answer.Get("code"), State: answer.Get("state"), Iss: answer.Get("iss"),
			}, nil
		},
	}))
	session := must.Get(sdk.NewClient(&sdk.Implementation{Name: "test", Version: "1"}, nil).Connect(t.Context(),
		&sdk.StreamableClientTransport{Endpoint: d.URL + "/mcp", HTTPClient: d.HTTP, OAuthHandler: handler}, nil))
	defer session.Close()
	check.Contains(t, must.Encode(must.Get(session.ListTools(t.Context(), nil))), "recall_search")
	check.Contains(t, d.Sh("nexusd grant list"), "Go SDK", "ana")
	access := must.Get(must.Get(handler.TokenSource(t.Context())).Token()).AccessToken

	tab.Open(d.URL + "/console/account")
	tab.Shows("You sign in with localhost", "Your role follows your groups")
	check.Lacks(t, tab.Text("main"), "Change password", "Set it up")
	tab.Menu("Sign out")
	through(tab, signInButton, provider, idp.Named("ana", "members"))
	tab.Await("Overview")
	check.Lacks(t, must.Encode(d.WithToken(access).ToolDefinitions()), "recall_search")
	tab.Menu("Sign out")
	through(tab, signInButton, provider, idp.Named("ana"))
	tab.Await("in no group")
	check.Equal(t, "her client is accepted", d.Accepts(access), false)
	check.Contains(t, d.Sh("nexusd user show ana; nexusd user enable ana"), "subject-of-ana", "stay suspended")
}

func TestACommandLineLogsInThroughTheProviderInABrowser(t *testing.T) {
	t.Parallel()
	provider, tab, laptop := idp.New(t), browser.NewTab(t), testbed.NewLaptop(t)
	d := testbed.NewDaemon(t, variables(provider)...)
	login := laptop.StartLogin(must.Decode[admin.Identity](d.Sh("nexusd whoami --json")).LoginCommand)
	tab.Open(login.Link)
	through(tab, signInButton, provider, idp.Named("ana", "members"))
	tab.Fill("[name=code]", login.Code)
	tab.Press("Allow")
	check.Equal(t, "the status of nexusd login", login.ExitStatus(), 0)
	check.Contains(t, laptop.Sh("nexusd whoami"), "ana (member)")

	tab.Menu("Sign out")
	through(tab, signInButton, provider, idp.Named("ana"))
	tab.Await("in no group")
	check.Contains(t, laptop.ShFails("nexusd token list"), "nexusd login")
}

func TestAnInvitedAdminRecoversWhileTheProviderIsDownInABrowser(t *testing.T) {
	t.Parallel()
	provider, tab := idp.New(t), browser.NewTab(t)
	d := testbed.NewDaemon(t, variables(provider)...)
	tab.Open(must.Decode[admin.Invitation](d.Sh("nexusd user invite bob --role admin --json")).URL)
	tab.Shows("Join this broker", "Accept with localhost")
	through(tab, "Accept with localhost", provider, idp.Named("robert"))
	tab.Menu("Sign out")
	d.NewUser("ada")
	check.Contains(t, strings.Join(strings.Fields(d.Sh("nexusd user list")), " "),
		"SIGN-IN", " invitation ada ", " password")

	must.Do(provider.Server.Close())
	d.CrashAndRestart()
	tab.Open(d.URL + "/console")
	tab.Press(signInButton)
	tab.Shows("is not available", "connection refused", "nexusd admin recover")
	tab.Open(regexp.MustCompile(`https://\S+`).FindString(d.Sh("nexusd admin recover --user bob")))
	tab.Fill("[name=new_password]", testbed.UserPassword, "[name=repeated]", testbed.UserPassword)
	tab.Press("Save and sign in")
	tab.Menu("Account & Sessions")
	tab.Shows("Change password", "You sign in with localhost")
}

func TestTheOwnerLinksTheProviderAndKeepsTheSecondFactorInABrowser(t *testing.T) {
	t.Parallel()
	provider := idp.New(t)
	tab := browser.NewOwnersTab(testbed.NewDaemon(t, variables(provider)...))
	tab.Menu("Account & Sessions")
	tab.Shows("Also sign in with your account")
	tab.Fill("#sso [name=password]", testbed.OwnerPassword)
	tab.Press("Link localhost")
	tab.Shows("will open this broker as admin")
	through(tab, "Go to localhost", provider, idp.Named("ana"))
	tab.Shows("You can now sign in with localhost")

	tab.Press("Set it up")
	key := tab.Text("#key code")
	tab.Fill("[name=code]", must.Get(totp.GenerateCode(key, time.Now())), "[name=password]", testbed.OwnerPassword)
	tab.Press("Turn it on")
	tab.Menu("Sign out")
	through(tab, signInButton, provider, idp.Named("ana"))
	tab.Shows("also asks for a code")
	tab.Fill("[name=code]", must.Get(totp.GenerateCode(key, time.Now().Add(30*time.Second))))
	tab.Press("Sign in")
	tab.Menu("Account & Sessions")
	tab.Await("Unlink localhost")
}
