package agentdock

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/coder/websocket"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/core/link"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/broker/internal/testbed/fleettest"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// fakeDock is a paired AgentDock whose messages the test writes.
type fakeDock struct {
	t          *testing.T
	fleet      *fleettest.Fleet
	node       *fleet.Node
	url, token string
	socket     *websocket.Conn
	// onPing, if set, says whether to answer.
	onPing func(context.Context, []byte) bool
}

func newFakeDock(t *testing.T) *fakeDock {
	return newFakeDockWith(t, wire.DefaultTiming(), func(*httptest.Server) {})
}

func newFakeDockWith(t *testing.T, timing wire.Timing, prepare func(*httptest.Server)) *fakeDock {
	hub := &Hub{Host: link.NewHost(link.Options{
		Timing: timing, MaxCalls: 2, MaxResult: 1 << 20,
		Results: memory.NewPool(8 << 20), Manifests: memory.NewPool(1 << 20),
	})}
	nodes := fleettest.New(t, hub.NewLink)
	server := httptest.NewUnstartedServer(hub.Handler(nodes.Fleet))
	prepare(server)
	server.Start()
	t.Cleanup(server.Close)
	t.Cleanup(func() { hub.Close(nodes.Nodes()) })
	d := &fakeDock{t: t, fleet: nodes, url: server.URL}
	d.node, d.token = nodes.Add("dock", "")
	return d
}

// connect returns nil once the broker is ready.
func (d *fakeDock) connect(version, deviceID string, features ...string) error {
	options := &websocket.DialOptions{
		HTTPHeader: http.Header{"Authorization": {"Bearer " + d.token}}, OnPingReceived: d.onPing,
	}
	socket, _, err := websocket.Dial(d.t.Context(), d.url, options) //nolint:bodyclose // the library owns the body
	d.socket = must.Get(socket, err)
	d.t.Cleanup(func() { _ = socket.CloseNow() })
	content := hello{DeviceID: deviceID, ProtocolVersion: version, Features: features}
	d.send(firstMessage{Type: "node.hello", Version: version, Hello: content})
	_, _, err = socket.Read(d.t.Context())
	return err
}

func (d *fakeDock) mustConnect(features ...string) {
	must.Do(d.connect(protocolVersion, d.node.DeviceID(), features...))
}

func (d *fakeDock) send(message any) {
	must.Do(d.socket.Write(d.t.Context(), websocket.MessageText, mcp.Encode(message)))
}

// next returns the next message of a type.
func (d *fakeDock) next(messageType string) mcp.Object {
	for {
		_, data, err := d.socket.Read(d.t.Context())
		if message := mcp.AsObject(must.Get(data, err)); message.Text("type") == messageType {
			return message
		}
	}
}

func (d *fakeDock) answer(invoke mcp.Object, result any) {
	d.send(map[string]any{"type": "tool.result", "request_id": invoke.Text("request_id"), "result": result})
}

func async(work func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- work() }()
	return done
}

func (d *fakeDock) call(ctx context.Context, credential string) <-chan error {
	call := wire.Call{Tool: "tool", Arguments: mcp.Raw("{}"), Client: wire.Client{Credential: credential}}
	return async(func() error {
		_, err := d.node.Link.Call(ctx, call, fleet.Caller{})
		return err
	})
}

func expectCode(t *testing.T, err error, code fault.Code) {
	t.Helper()
	if !fault.Is(err, code) {
		t.Fatalf("got %v, want %s", err, code)
	}
}

func TestACallWaitsForTheLinkWhoseToolsAreListedAlready(t *testing.T) {
	d := newFakeDock(t)
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	outcome := make(chan error, 1)
	// The write is that of the manifest, whose tools are listed by now.
	d.fleet.BeforeNextWrite(func() { outcome <- <-d.call(ended, "a") })
	d.mustConnect()
	if err := <-outcome; !errors.Is(err, context.Canceled) {
		t.Fatalf("the call did not wait: %v", err)
	}
}

func TestAHelloOfAnotherVersionOrDeviceIsRefused(t *testing.T) {
	d := newFakeDock(t)
	if d.connect(protocolVersion, "another-device") == nil || d.connect("3", d.node.DeviceID()) == nil {
		t.Fatal("a hello was accepted")
	}
	if status := d.node.Link.Status(); status.Online || status.Warning != errVersion.Error() {
		t.Fatalf("the status is %+v", status)
	}
	expectCode(t, <-d.call(t.Context(), "a"), fault.NodeOffline)
	d.mustConnect()
	if status := d.node.Link.Status(); !status.Online || status.Warning != "" {
		t.Fatalf("the status is %+v", status)
	}
}

func TestACallIsNotSentAgainOnTheNextLinkButAFileReadIs(t *testing.T) {
	d := newFakeDock(t)
	const readsFiles = "bridge.artifact.read.v1"
	d.mustConnect(readsFiles)
	called := d.call(t.Context(), "a")
	d.next("tool.invoke")
	buffer := make([]byte, 2)
	read := async(func() error {
		return d.node.Link.ReadFile(t.Context(), wire.FileRead{ID: "f", Size: 2}, buffer, true)
	})
	d.next("tool.invoke")

	d.mustConnect(readsFiles)
	expectCode(t, <-called, fault.OutcomeUnknown)
	again := d.next("tool.invoke")
	d.answer(again, map[string]any{"artifact_id": "f", "size_bytes": 2, "data_base64": []byte("ok")})
	if err := <-read; err != nil || again.Text("operation") != readArtifact || string(buffer) != "ok" {
		t.Fatalf("the next link got %s, and the read %q, %v", again.JSON(), buffer, err)
	}
}

func TestACredentialAtItsLimitIsRefusedUntilACallEnds(t *testing.T) {
	d := newFakeDock(t)
	d.mustConnect()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	first := d.call(ctx, "a")
	id := d.next("tool.invoke").Text("request_id")
	d.call(t.Context(), "a")
	d.next("tool.invoke")
	expectCode(t, <-d.call(t.Context(), "a"), fault.NodeBusy)

	other := d.call(t.Context(), "b")
	d.answer(d.next("tool.invoke"), nil)
	must.Do(<-other)
	cancel()
	<-first
	if cancelled := d.next("tool.cancel").Text("request_id"); cancelled != id {
		t.Fatalf("%s was cancelled in place of %s", cancelled, id)
	}
	next := d.call(t.Context(), "a")
	d.answer(d.next("tool.invoke"), nil)
	must.Do(<-next)
}

func TestAnOperationIsServedAsTheHelloSays(t *testing.T) {
	older := hello{}
	newer := hello{Features: []string{listsFeatures, "bridge.artifact.read.v1"}}
	for operation, want := range map[string][2]bool{
		callTool: {true, true}, readContext: {true, false}, readArtifact: {false, true},
	} {
		if got := [2]bool{older.serves(operation), newer.serves(operation)}; got != want {
			t.Errorf("%s is served by an older and a newer node: %v", operation, got)
		}
	}
}

func TestANodesErrorCannotPassForTheBrokersOwn(t *testing.T) {
	for reported, want := range map[string]fault.Code{
		`{"code":"DISK_FULL"}`:                 "DISK_FULL",
		`{"code":"X","category":"not_found"}`:  fault.NotFound,
		`{"code":"X","category":"validation"}`: fault.InvalidArgument,
		`{"code":"UNAUTHORIZED"}`:              nodeFailure,
		`{"code":"INTERNAL"}`:                  nodeFailure,
		`{"code":"not a code"}`:                nodeFailure,
	} {
		expectCode(t, decodeError(mcp.AsObject(mcp.Raw(reported))), want)
	}
}
