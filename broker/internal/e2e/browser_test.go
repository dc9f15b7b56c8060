//go:build browser

package e2e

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
)

func (b tab) signIn(password string) {
	b.t.Helper()
	b.shows("Sign in")
	b.fill("[name=user]", "admin", "[name=password]", password)
	b.press("Sign in")
}

func TestInABrowserTheOwnerSetsUpAndSecuresTheAccount(t *testing.T) {
	t.Parallel()
	h, b := newHub(t), newTab(t)
	b.open(h.url + "/console")
	b.shows("no owner yet")
	link := h.broker.find(t, `"setup_url":"([^"]+)"`)
	b.open(link)
	b.shows("Choose the owner")
	b.fill("[name=new_password]", ownerPassword, "[name=repeated]", ownerPassword)
	b.press("Save and sign in")
	other := h.newVisitor()
	other.signIn(ownerPassword)
	b.open(link)
	b.shows("That did not work", "used or expired")
	b.press("Go to the console")
	b.menu("Account & Sessions")
	b.shows("Account", "This browser", "Go-http-client")
	b.confirm("End sign-in", "127.0.0.1")
	equal(t, "the other browser", other.signedIn(), false)

	b.fill("#password [name=password]", ownerPassword, "[name=new_password]", "a new password", "[name=repeated]",
		"a new password")
	b.press("Change password")
	b.shows("Your password is changed")
	b.press("Set it up")
	b.shows("Set up a second factor")
	key := b.text("#key")
	b.fill("[name=code]", value(totp.GenerateCode(key, time.Now())), "[name=password]", "a new password")
	b.press("Turn it on")
	b.menu("Sign out")
	b.fill("[name=code]", value(totp.GenerateCode(key, time.Now().Add(30*time.Second))))
	b.signIn("a new password")
	b.menu("Account & Sessions")
	b.fill("#second-factor [name=password]", "a new password")
	b.press("Turn it off")
	b.shows("The second factor is off")
}

// withOAuthBroker runs the real commands, with an owner, a node with a file and a server, and brief access tokens.
func withOAuthBroker(t *testing.T) (*machine, client) {
	m := newMachine(t)
	m.sh("mkdir shared; printf 'from afar' >shared/f; echo " + ownerPassword + " | nexusd admin init --password-stdin")
	_, address := m.serve("--self-signed --listen 127.0.0.1:0 --oauth-token-ttl 3s")
	m.pair("laptop")
	servers := encode(map[string]any{
		"servers": map[string]any{"s": map[string]any{"command": "sh", "args": []string{"-c", serverCommand()}}},
	})
	must(os.WriteFile(filepath.Join(filepath.Dir(m.stateDir), "mcp.json"), []byte(servers), 0o600))
	m.start("agentlink run --share shared --mcp-config mcp.json")
	watcher := m.client(address, m.newToken("watcher"))
	eventually(t, "the node's server", func() bool { return watcher.definitions()["whoami"] != nil })
	m.env = append(m.env, "NODE_EXTRA_CA_CERTS="+filepath.Join(m.dataDir, "tls", "ca.pem"))
	return m, m.client(address, "")
}

func (b tab) consent(url, client string, ticks ...string) {
	b.t.Helper()
	b.open(url)
	b.signIn(ownerPassword)
	for _, label := range ticks {
		b.tick(label)
	}
	b.shows(client, "a program on this computer")
	b.press("Allow")
}

func TestInABrowserTheGoSDKSignsInAndRefreshes(t *testing.T) {
	t.Parallel()
	m, c := withOAuthBroker(t)
	b, answers, consents := newTab(t), make(chan url.Values, 9), 0
	callback := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		answers <- r.URL.Query()
		fmt.Fprint(w, "Connected")
	}))
	defer callback.Close()
	handler := value(auth.NewAuthorizationCodeHandler(&auth.AuthorizationCodeHandlerConfig{
		Client: c.http, DynamicClientRegistrationConfig: &auth.DynamicClientRegistrationConfig{
			Metadata: &oauthex.ClientRegistrationMetadata{
				ClientName: "Go SDK", RedirectURIs: []string{callback.URL + "/callback"},
			},
		},
		AuthorizationCodeFetcher: func(
			_ context.Context, args *auth.AuthorizationArgs,
		) (*auth.AuthorizationResult, error) {
			consents++
			b.consent(args.URL, "Go SDK", "Only read", "Only some", "laptop")
			answer := receive(t, answers)
			return &auth.AuthorizationResult{
				Code: answer.Get("code"), State: answer.Get("state"), Iss: answer.Get("iss"),
			}, nil
		},
	}))
	session := value(sdk.NewClient(&sdk.Implementation{Name: "test", Version: "1"}, nil).
		Connect(t.Context(),
			&sdk.StreamableClientTransport{Endpoint: c.url + "/mcp", HTTPClient: c.http, OAuthHandler: handler}, nil))
	defer session.Close()
	read := &sdk.CallToolParams{Name: "read_file", Arguments: map[string]string{"node_id": "laptop", "path": "f"}}
	contains(t, sdkText(t, session, read), "from afar")

	source := value(handler.TokenSource(t.Context()))
	first := value(source.Token())
	eventually(t, "expiry", func() bool { return !c.opens(first.AccessToken) })
	contains(t, sdkText(t, session, read), "from afar")
	equal(t, "rotated, and consents", fmt.Sprint(value(source.Token()).RefreshToken != first.RefreshToken, consents),
		"true 1")
	contains(t, m.sh("nexusd grant list"), "Go SDK", "laptop", "read-only")
}

func TestInABrowserTheTypeScriptSDKSignsInAndRefreshes(t *testing.T) {
	t.Parallel()
	m, c := withOAuthBroker(t)
	for endpoint, params := range map[string]string{
		"/mcp":                `{"name":"read_file","arguments":{"node_id":"laptop","path":"f"}}`,
		"/nodes/laptop/s/mcp": `{"name":"whoami","arguments":{"text":"from afar"}}`,
	} {
		script := m.start(fmt.Sprintf("node %q %s '%s'", filepath.Join(npmDir(), "oauth-client.mjs"), c.url+endpoint,
			params))
		newTab(t).consent(script.find(t, `open (\S+)\n`), "TypeScript SDK")
		equal(t, "exit status", script.wait(), 0)
		script.find(t, `(before: .*from afar.*\nafter: .*from afar.*\nrotated: true)`)
	}
}

func TestInABrowserTheConformanceSuitesAuthorizationScenariosPass(t *testing.T) {
	t.Parallel()
	m, c := withOAuthBroker(t)
	a, results := c.register(`{"client_name":"Conformance","redirect_uris":["http://127.0.0.1/callback"]}`), t.TempDir()
	suite := m.start(
		fmt.Sprintf("%q authorization --url %s --resource %[2]s/mcp --client-id %s --port %d --output-dir %q",
			filepath.Join(npmDir(), "node_modules/.bin/conformance"), c.url, a.ID, freePort(), results))
	newTab(t).consent(suite.find(t, `(https://\S+/oauth/authorize\?\S+)\s`), "Conformance")
	equal(t, "exit status", suite.wait(), 0)
	files := value(filepath.Glob(filepath.Join(results, "*", "checks.json")))
	equal(t, "scenarios", len(files), 2)
	for _, file := range files {
		for _, check := range decode[[]struct{ ID, Status string }](string(value(os.ReadFile(file)))) {
			equal(t, check.ID, check.Status, "SUCCESS")
			t.Log(check.ID)
		}
	}
}
