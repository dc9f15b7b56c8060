package e2e

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
)

func TestNoSecretOrArgumentReachesALogOrTheDisk(t *testing.T) {
	t.Parallel()
	m := newMachine(t,
		"NEXUS_AUTH_TOKEN=planted-api-token-of-some-length", "NEXUS_LOG_LEVEL=debug", "AGENTLINK_LOG_LEVEL=debug")
	home := filepath.Dir(m.stateDir)
	must(os.Mkdir(filepath.Join(home, "shared"), 0o700))
	must(os.WriteFile(filepath.Join(home, "shared", "f"), []byte("planted-result"), 0o600))
	broker, address := m.serve("--self-signed --listen 127.0.0.1:0 >stdout")
	link := decode[map[string]string](m.sh("cat stdout"))["setup_url"]
	command := regexp.MustCompile(`agentlink pair .*`).FindString(m.sh("nexusd pair"))
	m.sh(command + " --name n")
	node := m.start("agentlink run --share shared")
	m.awaitOnline()

	c := m.client(address, m.newToken("token"))
	v := c.newVisitor()
	v.setUp(link, ownerPassword)
	c.newVisitor().submit("/console/sign-in", "user", "planted-name", "password", "planted-guess")
	a := c.register(`{"redirect_uris":["` + redirectURI + `"],"token_endpoint_auth_method":"client_secret_post"}`)
	code := v.allow(a.request("state", "planted-state"), "level", "approve")
	a.exchange("planted-code", "client_secret", a.Secret, "code_verifier", "planted-verifier")
	a.exchange(code, "client_secret", "planted-secret")
	a.do(http.MethodPost, "/oauth/token?planted-query=%", "planted-form=%")
	first := a.exchange(code, "client_secret", a.Secret)
	second := a.refresh(first.Refresh, "client_secret", a.Secret)

	granted := c.as(second.Access)
	contains(t, granted.call("read_file", `{"node_id":"n","path":"f"}`).text(t), "planted-result")
	granted.call("read_file", `{"node_id":"n","path":"planted-path"}`).fails(t)
	granted.call("fleet_call", `{"tool":"read_file","nodes":"*","arguments":{"path":"planted-path"}}`).text(t)
	granted.call("recall_search", `{"query":"planted-query"}`).text(t)
	held := granted.callAsync("recall_write",
		`{"action":"create","target":"markdown","confirmed":true,"path":"recall/a.md","content":"planted-held"}`)
	eventually(t, "a call that waits", func() bool {
		return strings.Contains(m.sh("nexusd approval list"), "planted-held")
	})
	m.sh("nexusd approval deny " + strings.Fields(m.sh("nexusd approval list"))[0])
	receive(t, held).fails(t, "NOT_APPROVED")
	download := granted.publish("f").URL
	c.get(download).is(t, 200, "planted-result")
	c.as("planted-api-token-of-some-length").get("/v1/nodes")
	c.as("planted-bearer").list()
	contains(t, m.sh("nexusd grant list"), "Unnamed client", "with approval", redirectURI)
	audit := m.sh("nexusd audit --json")
	contains(t, audit, "owner.sign_in", "grant.create", "approval.deny", "download")

	node.end(syscall.SIGTERM)
	broker.end(syscall.SIGTERM)
	equal(t, "the search can succeed", len(filesWith(m.dataDir, a.ID)) > 0, true)
	for _, secret := range append(regexp.MustCompile(`nx[a-z]_\w+|pair_\w+`).
		FindAllString(link+command+v.cookies()+first.Refresh+m.sh("cat state/identity.json"), -1),
		"planted", verifier, c.token, a.Secret, code, first.Access, second.Access,
		strings.Split(second.Refresh, ".")[1], v.csrf, strings.Split(download, "/")[4]) {
		lacks(t, broker.output.String()+node.output.String()+audit, secret)
		equal(t, "files with "+secret, fmt.Sprint(filesWith(m.dataDir, secret)), "[]")
	}
}
