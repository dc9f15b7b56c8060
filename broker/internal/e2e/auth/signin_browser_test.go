//go:build browser

package auth

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/modelcontextprotocol/go-sdk/auth"
	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/modelcontextprotocol/go-sdk/oauthex"
	"github.com/pquerna/otp/totp"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/browser"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestInABrowserTheOwnerSetsUpAndSecuresTheAccount(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	tab := browser.NewTab(t)
	tab.Open(d.URL + "/console")
	tab.Shows("no owner yet")
	link := d.Process.Find(t, `"setup_url":"([^"]+)"`)
	tab.Open(link)
	tab.Shows("Choose your password")
	tab.Fill("[name=new_password]", testbed.OwnerPassword, "[name=repeated]", testbed.OwnerPassword)
	tab.Press("Save and sign in")
	other := d.NewWebClient()
	other.SignIn(testbed.OwnerPassword)
	tab.Open(link)
	tab.Shows("That did not work", "used or expired")
	tab.Press("Go to the console")
	tab.Menu("Account & Sessions")
	tab.Shows("Account", "This browser", "Go-http-client")
	tab.Confirm("End sign-in", "127.0.0.1")
	check.Equal(t, "the other browser", signedIn(other), false)

	tab.Fill("#password [name=password]",
		testbed.OwnerPassword, "[name=new_password]", "a new password", "[name=repeated]", "a new password")
	tab.Press("Change password")
	tab.Shows("Your password is changed")
	tab.Press("Set it up")
	tab.Shows("Set up a second factor")
	key := tab.Text("#key code")
	tab.Fill("[name=code]", must.Get(totp.GenerateCode(key, time.Now())), "[name=password]", "a new password")
	tab.Press("Turn it on")
	tab.Menu("Sign out")
	tab.Fill("[name=code]", must.Get(totp.GenerateCode(key, time.Now().Add(30*time.Second))))
	signIn(tab, "a new password")
	tab.Menu("Account & Sessions")
	tab.Fill("#second-factor [name=password]", "a new password")
	tab.Press("Turn it off")
	tab.Shows("The second factor is off")
}

// withOAuthBroker runs the real commands, with an owner, a node with a file and a server, and brief access tokens.
func withOAuthBroker(t *testing.T) (*testbed.Machine, testbed.Client) {
	m := testbed.NewMachine(t)
	m.Sh("mkdir shared; printf 'from afar' >shared/f")
	m.InitOwner()
	_, address := m.Serve("--self-signed --listen 127.0.0.1:0 --oauth-token-ttl 3s")
	m.Pair("laptop")
	servers := must.Encode(map[string]any{
		"servers": map[string]any{"s": map[string]any{"command": "sh", "args": []string{"-c", mock.ServerCommand()}}},
	})
	m.WriteFile("mcp.json", servers)
	m.Start("agentlink run --share shared --mcp-config mcp.json")
	watcher := m.NewClient(address, m.NewToken("watcher"))
	check.Eventually(t, "the node's server", func() bool { return watcher.ToolDefinitions()["whoami"] != nil })
	m.Env = append(m.Env, "NODE_EXTRA_CA_CERTS="+filepath.Join(m.DataDir, "tls", "ca.pem"))
	return m, m.NewClient(address, "")
}

func consent(tab browser.Tab, url, client string, ticks ...string) {
	tab.T.Helper()
	tab.Open(url)
	signIn(tab, testbed.OwnerPassword)
	for _, label := range ticks {
		tab.Tick(label)
	}
	tab.Shows(client, "a program on this computer")
	tab.Press("Allow")
}

func TestInABrowserTheGoSDKSignsInAndRefreshes(t *testing.T) {
	t.Parallel()
	m, c := withOAuthBroker(t)
	tab := browser.NewTab(t)
	answers := make(chan url.Values, 9)
	consents := 0
	callback := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		answers <- r.URL.Query()
		fmt.Fprint(w, "Connected")
	}))
	defer callback.Close()
	handler := must.Get(auth.NewAuthorizationCodeHandler(&auth.AuthorizationCodeHandlerConfig{
		Client: c.HTTP, DynamicClientRegistrationConfig: &auth.DynamicClientRegistrationConfig{
			Metadata: &oauthex.ClientRegistrationMetadata{
				ClientName: "Go SDK", RedirectURIs: []string{callback.URL + "/callback"},
			},
		},
		AuthorizationCodeFetcher: func(
			_ context.Context, args *auth.AuthorizationArgs,
		) (*auth.AuthorizationResult, error) {
			consents++
			consent(tab, args.URL, "Go SDK", "Only read", "Only some", "laptop")
			answer := check.Receive(t, answers)
			return &auth.AuthorizationResult{
				Code: answer.Get("code"), State: answer.Get("state"), Iss: answer.Get("iss"),
			}, nil
		},
	}))
	session := must.Get(sdk.NewClient(&sdk.Implementation{Name: "test", Version: "1"}, nil).Connect(t.Context(),
		&sdk.StreamableClientTransport{Endpoint: c.URL + "/mcp", HTTPClient: c.HTTP, OAuthHandler: handler}, nil))
	defer session.Close()
	read := &sdk.CallToolParams{Name: "read_file", Arguments: map[string]string{"node_id": "laptop", "path": "f"}}
	check.Contains(t, testbed.SDKText(t, session, read), "from afar")

	source := must.Get(handler.TokenSource(t.Context()))
	first := must.Get(source.Token())
	check.Eventually(t, "expiry", func() bool { return !c.Accepts(first.AccessToken) })
	check.Contains(t, testbed.SDKText(t, session, read), "from afar")
	check.Equal(t, "rotated, and consents",
		fmt.Sprint(must.Get(source.Token()).RefreshToken != first.RefreshToken, consents), "true 1")
	check.Contains(t, m.Sh("nexusd grant list"), "Go SDK", "laptop", "read-only")
}

func TestInABrowserTheTypeScriptSDKSignsInAndRefreshes(t *testing.T) {
	t.Parallel()
	must.Do(os.CopyFS(browser.NPMDir(), os.DirFS("testdata"))) // the script must lie beside node_modules
	m, c := withOAuthBroker(t)
	for endpoint, params := range map[string]string{
		"/mcp":                `{"name":"read_file","arguments":{"node_id":"laptop","path":"f"}}`,
		"/nodes/laptop/s/mcp": `{"name":"whoami","arguments":{"text":"from afar"}}`,
	} {
		script := m.Start(fmt.Sprintf("node %q %s '%s'",
			filepath.Join(browser.NPMDir(), "oauth-client.mjs"), c.URL+endpoint, params))
		consent(browser.NewTab(t), script.Find(t, `open (\S+)\n`), "TypeScript SDK")
		check.Equal(t, "exit status", script.ExitStatus(), 0)
		script.Find(t, `(before: .*from afar.*\nafter: .*from afar.*\nrotated: true)`)
	}
}

func TestInABrowserTheConformanceSuitesAuthorizationScenariosPass(t *testing.T) {
	t.Parallel()
	m, c := withOAuthBroker(t)
	app := c.RegisterOAuthClient(`{"client_name":"Conformance","redirect_uris":["http://127.0.0.1/callback"]}`)
	results := t.TempDir()
	suite := m.Start(
		fmt.Sprintf("%q authorization --url %s --resource %[2]s/mcp --client-id %s --port %d --output-dir %q",
			filepath.Join(browser.NPMDir(), "node_modules/.bin/conformance"),
			c.URL, app.ID, testbed.FreePort(), results))
	consent(browser.NewTab(t), suite.Find(t, `(https://\S+/oauth/authorize\?\S+)\s`), "Conformance")
	check.Equal(t, "exit status", suite.ExitStatus(), 0)
	files := must.Get(filepath.Glob(filepath.Join(results, "*", "checks.json")))
	check.Equal(t, "scenarios", len(files), 2)
	for _, file := range files {
		for _, result := range must.Decode[[]struct{ ID, Status string }](string(must.Get(os.ReadFile(file)))) {
			check.Equal(t, result.ID, result.Status, "SUCCESS")
			t.Log(result.ID)
		}
	}
}

func signIn(tab browser.Tab, password string) {
	tab.T.Helper()
	tab.Shows("Sign in")
	tab.Fill("[name=user]", "admin", "[name=password]", password)
	tab.Press("Sign in")
}
