package people

import (
	"bufio"
	"context"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/coder/websocket"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/cli/filecopy"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/fixture"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func laptopOf(web *testbed.WebClient) *testbed.Machine {
	laptop := testbed.NewLaptop(web.T)
	laptop.LogIn(web)
	return laptop
}

// shareFolder has a laptop's user pair it as a node, which shares the folder "share" and their settings.
func shareFolder(m *testbed.Machine, name string) {
	m.Pair(name)
	m.Sh("mkdir share")
	m.Start("agentlink run --share-write share --share .config --share-hidden")
	check.Eventually(m.T, name+" online", func() bool {
		return regexp.MustCompile(name + ` .*online`).MatchString(m.Sh("nexusd node list"))
	})
}

func TestCommandsHaveTheRightsOfTheirLogin(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	boss := laptopOf(d.SignInOwner())
	ada, eve := laptopOf(d.NewUser("ada --role member").WebClient), laptopOf(d.NewUser("eve --role auditor").WebClient)
	shareFolder(boss, "nas")
	shareFolder(ada, "pi")

	for _, command := range []string{
		"health", "doctor", "audit", "node list", "user list", "token list", "grant list", "approval list", "job list",
		"guard list", "tool list", "plugin list", "admin sign-ins",
	} {
		boss.Sh("nexusd " + command)
		eve.Sh("nexusd " + command + " --json")
	}
	boss.Sh("nexusd plugin logs recall --follow=false && nexusd mcp list nas")
	check.Contains(t, boss.Sh("nexusd __complete node rename n"), "nas")
	following := eve.Start("nexusd audit --follow")
	ada.NewToken("adas-token")
	following.Output.Await(t, "adas-token")

	// Bundled plugins' commands, and the import from NexusDock, read and write the laptop's files.
	boss.Sh("mkdir -p in old/recall/docs && echo plums > in/fruit.md && echo pears > old/recall/docs/old.md")
	boss.Sh("nexusd recall import in && nexusd import nexusdock --recall-dir old && nexusd recall export out")
	check.Contains(t, boss.Sh("grep -rh . out"), "plums", "pears")

	check.Lacks(t, ada.Sh("nexusd node list; nexusd token list"), "nas", "everything")
	ada.Sh(`nexusd call list_dir '{"node_id":"pi"}'`)
	check.Contains(t, ada.ShFails("nexusd cp pi:"+ada.LoginFile()+" ."), "private")
	ada.Sh("echo adas-key | nexusd vault set door")
	check.Contains(t, ada.Sh("nexusd vault list"), "door")
	check.Lacks(t, boss.Sh("nexusd vault list"), "door")
	for _, refused := range []struct {
		who     *testbed.Machine
		command string
		want    string
	}{
		{ada, "user invite mallory --role admin", "admin"}, {ada, "plugin disable recall", "admin"},
		{ada, "recall export out", "admin"}, {ada, "cp nas:x .", "nas"}, {boss, "cp pi:x .", "cannot use the node pi"},
		{eve, "token create t", "auditor"}, {eve, "node disable nas", "auditor"}, {eve, "recall export out", "auditor"},
	} {
		check.Contains(t, refused.who.ShFails("nexusd "+refused.command), refused.want)
	}
	eve.ShFails(`nexusd call list_dir '{"node_id":"nas"}'`)

	boss.Sh("nexusd user edit ada --node nas")
	ada.Sh("echo hello > f && nexusd cp f pi: && nexusd cp pi:f nas: && nexusd cp nas:f back && cmp f back")
	boss.Sh("nexusd user edit ada --role auditor")
	check.Equal(t, "the role now", identity(ada).Role, authz.Auditor)
	check.Contains(t, ada.ShFails("nexusd token create t"), "auditor")
	eve.Sh("nexusd logout")
	check.Equal(t, "following after a logout", following.ExitStatus(), 1)
	check.Contains(t, following.Output.String(), loginEnded)
}

func TestAnInstalledPluginsCommandsRunOnALaptop(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	laptop := laptopOf(b.SignInOwner())
	check.Contains(t, laptop.ShFails("nexusd alpha greet Ada"), "unknown command")
	b.Install(fixture.Options{Name: "alpha", Version: "1", Command: "alpha", Guards: []fixture.Guard{{Name: "ask"}}})
	laptop.WriteFile("notes", "on the laptop\n")
	check.Contains(t, laptop.Sh("nexusd alpha greet Ada --notes notes"), "on the laptop", "fine Ada")
	check.Contains(t, laptop.Sh("nexusd --help"), "Commands of alpha")
	check.Contains(t, laptop.Sh("nexusd __complete alpha greet A"), "Ada")
	laptop.Sh("nexusd alpha save copy < notes && cmp notes copy")

	b.NewNode("n", testbed.WithTools(mock.Echo))
	held := laptop.Start(`nexusd call echo '{"node_id":"n","a":"let through"}'`)
	laptop.Sh("nexusd approval allow " + held.Find(t, `nexusd approval allow (\w+)`))
	held.Output.Await(t, "let through")

	waiting := laptop.Start("sh -c 'mkfifo pipe; exec nexusd alpha save late <> pipe'")
	waiting.Output.Await(t, "reading")
	b.Manage(http.MethodDelete, "/v1/owner/sign-ins/"+identity(laptop).ID, nil, nil)
	laptop.Sh("echo more > pipe")
	check.Equal(t, "a command whose login has ended", waiting.ExitStatus(), 1)
	laptop.Sh("test ! -e late")
	check.Contains(t, laptop.ShFails("nexusd alpha greet Ada"), loginEnded)
}

func TestLongCallsAndCommandsAreNeverSilent(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, func(c *broker.Config) { c.Timing.KeepAlive = 10 * time.Millisecond })
	web, gate := b.SignInOwner(), mock.NewGate()
	laptop := laptopOf(web)
	b.NewNode("n", testbed.WithTools(gate.Tool()))
	withToken := b.WithToken(laptop.LoginToken())
	//nolint:bodyclose // it is, below
	resp := must.Get(withToken.Open(t.Context(), http.MethodPost, "/v1/tools/wait/call?keep_alive=true", `{}`))
	defer resp.Body.Close()
	body := bufio.NewReader(resp.Body)
	check.Equal(t, "what comes meanwhile", string(must.Get(body.Peek(3))), "   ")

	b.Install(fixture.Options{Name: "alpha", Version: "1", Command: "alpha"})
	var pings atomic.Int32
	//nolint:bodyclose // Dial does
	conn, _, err := websocket.Dial(t.Context(), b.URL+"/v1/plugins/alpha/command", &websocket.DialOptions{
		HTTPClient: b.HTTP, HTTPHeader: http.Header{"Authorization": {"Bearer " + withToken.Token}},
		OnPingReceived: func(context.Context, []byte) bool { return pings.Add(1) > 0 },
	})
	must.Do(err)
	defer conn.CloseNow()
	conn.CloseRead(t.Context())
	check.Eventually(t, "pings", func() bool { return pings.Load() > 2 })

	laptop.LogIn(web) // this ends the call, whose status has been sent
	check.Contains(t, string(must.Get(io.ReadAll(body))), `"isError":true`, "UNAUTHORIZED")
	call := laptop.Start(`nexusd call wait '{"a":"at last"}'`)
	check.Receive(t, gate.Started)
	check.Receive(t, gate.Started)
	pings.Store(0)
	check.Eventually(t, "time for spaces", func() bool { return pings.Load() > 2 })
	gate.Release()
	check.Equal(t, "the long call's status", call.ExitStatus(), 0)
	check.Contains(t, call.Output.String(), "at last")
}

// valve stands between a laptop and the broker. While it is shut, it holds each connection after its first 2 MB.
type valve struct {
	address string
	shut    sync.RWMutex
}

func newValve(t *testing.T, upstream string) *valve {
	listener := must.Get(net.Listen("tcp", "127.0.0.1:0"))
	v := &valve{address: listener.Addr().String()}
	var running sync.WaitGroup
	pass := func(to, from net.Conn) {
		defer to.Close()
		if _, err := io.CopyN(to, from, 2<<20); err == nil {
			v.shut.RLock()
			v.shut.RUnlock()         //nolint:staticcheck // it only waits
			_, _ = io.Copy(to, from) // either end may leave
		}
	}
	running.Go(func() {
		for near, err := listener.Accept(); err == nil; near, err = listener.Accept() {
			far := must.Get(net.Dial("tcp", upstream))
			running.Go(func() { pass(far, near) })
			running.Go(func() { pass(near, far) })
		}
	})
	t.Cleanup(func() {
		must.Do(listener.Close())
		running.Wait()
	})
	return v
}

// hold starts a copy, and runs meanwhile once dir has a part of it.
func (v *valve) hold(m *testbed.Machine, arguments, dir string, meanwhile func(*testbed.Process)) *testbed.Process {
	v.shut.Lock()
	defer v.shut.Unlock()
	p := m.Start("nexusd cp " + arguments)
	check.Eventually(m.T, "a part in "+dir, func() bool {
		for _, part := range must.Get(filepath.Glob(filepath.Join(dir, ".*-part-*"))) {
			if info, err := os.Stat(part); err == nil && info.Size() > 0 {
				return true
			}
		}
		return false
	})
	meanwhile(p)
	return p
}

func TestALaptopsCopiesResumeAndEndWithItsUser(t *testing.T) {
	t.Parallel()
	b, share := testbed.NewBroker(t), t.TempDir()
	node := b.NewNode("nas", agentlink.Config{WriteShares: []string{share}})
	ada, v, laptop := b.NewUser("ada", authz.Member), newValve(t, b.Config.Listen), testbed.NewLaptop(t)
	b.Manage(http.MethodPatch, "/v1/users/ada", map[string]any{"nodes": []string{"nas"}}, nil)
	logIn := func() {
		laptop.StartLogin(strings.Replace(loginCommand(ada.WebClient), b.Config.Listen, v.address, 1)).
			Confirm(ada.WebClient)
	}
	logIn()
	laptop.Sh("mkdir -p here/inner down && echo small > here/inner/small")
	laptop.WriteFile("here/big", string(testbed.RandomBytes(2*testbed.StallSize)))
	down := filepath.Join(laptop.Home(), "down")
	for _, c := range []struct{ arguments, dir, compare string }{
		{"here/big nas:", share, "cmp here/big " + share + "/big"},
		{"-r here nas:", share, "diff -r here " + share + "/here"},
		{"nas:big down", down, "cmp here/big down/big"}, {"-r nas:here down", down, "diff -r here down/here"},
	} {
		cut := v.hold(laptop, c.arguments, c.dir, func(p *testbed.Process) { p.Stop(syscall.SIGINT) })
		check.Contains(t, cut.Output.String(), "repeat the command to resume")
		result := must.Decode[filecopy.Result](laptop.Sh("nexusd cp --json " + c.arguments))
		check.Equal(t, c.arguments+" resumed", result.Resumed > 0, true)
		laptop.Sh(c.compare)
	}
	check.Equal(t, "snapshots on the node", laptop.Sh("find "+node.Config.StateDir+" -size +1M"), "")

	// Only the credential that obtained a link ends it.
	link := must.Decode[struct{ URL string }](b.Call("file_publish", `{"path":"big"}`).Text(t)).URL
	b.WithToken(laptop.LoginToken()).Do(http.MethodPost, "/v1/nodes/discard-link", `{"url":"`+link+`"}`).
		Contains(t, http.StatusNotFound, "no such link")
	check.Equal(t, "another's link", b.Get(link, "Range", "bytes=0-0").Status, http.StatusPartialContent)

	setDisabled := func(to bool) { b.Manage(http.MethodPatch, "/v1/users/ada", map[string]bool{"disabled": to}, nil) }
	for arguments, dir := range map[string]string{"here/big nas:late": share, "nas:big down/late": down} {
		cut := v.hold(laptop, arguments, dir, func(*testbed.Process) { setDisabled(true) })
		check.Equal(t, arguments+" of a disabled user", cut.ExitStatus(), 1)
		check.Contains(t, cut.Output.String(), loginEnded)
		laptop.Sh("test ! -e " + dir + "/late")
		setDisabled(false)
		ada.SignInAs("ada", testbed.UserPassword)
		logIn()
	}
}
