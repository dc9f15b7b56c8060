package auth

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestNoSecretOrArgumentReachesALogOrTheDisk(t *testing.T) {
	t.Parallel()
	m := testbed.NewMachine(t, "NEXUS_AUTH_TOKEN=planted-api-token-of-some-length",
		"NEXUS_LOG_LEVEL=debug", "AGENTLINK_LOG_LEVEL=debug")
	home := m.Home()
	must.Do(os.Mkdir(filepath.Join(home, "shared"), 0o700))
	must.Do(os.WriteFile(filepath.Join(home, "shared", "f"), []byte("planted-result"), 0o600))
	broker, address := m.Serve("--self-signed --listen 127.0.0.1:0 >stdout")
	link := must.Decode[map[string]string](m.Sh("cat stdout"))["setup_url"]
	command := regexp.MustCompile(`agentlink pair .*`).FindString(m.Sh("nexusd pair"))
	m.Sh(command + " --name n")
	node := m.Start("agentlink run --share shared")
	m.AwaitOnline()

	c := m.NewClient(address, m.NewToken("token"))
	web := c.NewWebClient()
	setUp(web, link, testbed.OwnerPassword)
	c.NewWebClient().Submit("/console/sign-in", "user", "planted-name", "password", "planted-guess")
	app := c.RegisterOAuthClient(
		`{"redirect_uris":["` + testbed.RedirectURI + `"],"token_endpoint_auth_method":"client_secret_post"}`)
	code := web.Consent(app.AuthorizeURL("state", "planted-state"), "level", "approve")
	app.Exchange("planted-code", "client_secret", app.Secret, "code_verifier", "planted-verifier")
	app.Exchange(code, "client_secret", "planted-secret")
	app.Do(http.MethodPost, "/oauth/token?planted-query=%", "planted-form=%")
	first := app.Exchange(code, "client_secret", app.Secret)
	second := app.Refresh(first.Refresh, "client_secret", app.Secret)

	granted := c.WithToken(second.Access)
	check.Contains(t, granted.Call("read_file", `{"node_id":"n","path":"f"}`).Text(t), "planted-result")
	granted.Call("read_file", `{"node_id":"n","path":"planted-path"}`).Fails(t)
	granted.Call("fleet_call", `{"tool":"read_file","nodes":"*","arguments":{"path":"planted-path"}}`).Text(t)
	granted.Call("recall_search", `{"query":"planted-query"}`).Text(t)
	held := granted.CallAsync("recall_write",
		`{"action":"create","target":"markdown","confirmed":true,"path":"recall/a.md","content":"planted-held"}`)
	check.Eventually(t, "a call that waits", func() bool {
		return strings.Contains(m.Sh("nexusd approval list"), "planted-held")
	})
	m.Sh("nexusd approval deny " + strings.Fields(m.Sh("nexusd approval list"))[0])
	check.Receive(t, held).Fails(t, "NOT_APPROVED")
	download := granted.Publish("f").URL
	c.Get(download).Equals(t, 200, "planted-result")
	c.WithToken("planted-api-token-of-some-length").Get("/v1/nodes")
	c.WithToken("planted-bearer").ListTools()
	check.Contains(t, m.Sh("nexusd grant list"), "Unnamed client", "with approval", testbed.RedirectURI)
	audit := m.Sh("nexusd audit --json")
	check.Contains(t, audit, "owner.sign_in", "grant.create", "approval.deny", "download")

	node.Stop(syscall.SIGTERM)
	broker.Stop(syscall.SIGTERM)
	check.Equal(t, "the search can succeed", len(testbed.FilesContaining(m.DataDir, app.ID)) > 0, true)
	for _, secret := range append(regexp.MustCompile(`nx[a-z]_\w+|pair_\w+`).
		FindAllString(link+command+web.Cookies()+first.Refresh+m.Sh("cat state/identity.json"), -1),
		"planted", testbed.PKCEVerifier, c.Token, app.Secret, code, first.Access, second.Access,
		strings.Split(second.Refresh, ".")[1], web.CSRF, strings.Split(download, "/")[4]) {
		check.Lacks(t, broker.Output.String()+node.Output.String()+audit, secret)
		check.Equal(t, "files with "+secret, fmt.Sprint(testbed.FilesContaining(m.DataDir, secret)), "[]")
	}
}
