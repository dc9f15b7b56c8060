//go:build compat

package plugins

import (
	"net/http"
	"os"
	"syscall"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
)

// The released broker installs one plugin, and this tree's takes it over and installs the other.
func TestReleasedPluginsRunOnThisBroker(t *testing.T) {
	released := os.Getenv("RELEASED_BIN")
	if released == "" {
		t.Fatal("RELEASED_BIN is not set: run scripts/compat")
	}
	m := testbed.NewMachine(t, "RELEASED="+released)
	broker := m.Start(`"$RELEASED/nexusd" serve --listen 127.0.0.1:0`)
	broker.Output.Await(t, "broker is ready")
	m.Sh(`"$RELEASED/nexusd" plugin install "$RELEASED/changes-plugin"`)
	m.Sh(`"$RELEASED/nexusd" plugin config changes keep=2`)
	check.Equal(t, "exit status", broker.Stop(syscall.SIGTERM), 0)

	d := &testbed.Daemon{Machine: m, T: t}
	d.StartBroker()
	d.Token = d.NewToken("everything")
	check.Contains(t, m.Sh(`nexusd plugin install "$RELEASED/hello-plugin"`), "Installed hello")
	check.Contains(t, d.Call("hello", `{"name":"Ada"}`).Text(t), "Hello, Ada!")
	d.Call("hello", `{}`).Fails(t, "INVALID_ARGUMENT")

	m.Sh("mkdir share && echo one > share/f")
	m.Pair("pi")
	m.Start("agentlink run --share share")
	m.AwaitOnline()
	changed := func() string { return d.Call("file_changed", `{"node":"pi","path":"f"}`).Text(t) }
	check.Contains(t, changed(), `"changed":true`)
	m.Sh("nexusd plugin restart changes")
	check.Contains(t, changed(), `"changed":false`)
	m.Sh("echo two > share/f")
	check.Contains(t, changed(), `"changed":true`)
	check.Contains(t, m.Sh("nexusd plugin config changes --json"), `"keep": 2`)
	check.Contains(t, m.ShFails("nexusd plugin config changes keep=0"), "keep must be from 1 to 1000")
	check.Contains(t, d.SignInOwner().Get("/v1/changes").Body, `"path":"f"`)

	// It knows nothing of users, so its owner routes are for admins, whatever a member reaches.
	d.NewUser("ed --role admin").Get("/v1/changes").Contains(t, http.StatusOK, `"path":"f"`)
	for _, user := range []string{"ada --role member --node pi --permission changes.write", "di --role auditor"} {
		d.NewUser(user).Get("/v1/changes").Contains(t, http.StatusForbidden, "Only an admin")
	}
}
