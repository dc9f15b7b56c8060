package pluginhost

import (
	"bytes"
	"context"
	"log/slog"
	"net"
	"regexp"
	"strings"
	"testing"

	"github.com/rs/zerolog"
	"google.golang.org/grpc"

	"github.com/nexusd/nexusd/broker/internal/platform/store/badger"
	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/sdk"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

func orPanic[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func newTestState(tb testing.TB, broker hostcore.Broker) *hostcore.State {
	db := orPanic(badger.Open(tb.TempDir(), zerolog.Nop()))
	tb.Cleanup(func() { _ = db.Close() })
	return orPanic(hostcore.OpenState(hostcore.StateOptions{
		Name: "p", KV: storageOf(db, "p"), Broker: broker, Key: make([]byte, 32), Quota: 1 << 20,
	}))
}

// connect returns a connection, and a function that puts a server at its other end.
func connect(t *testing.T) (*grpc.ClientConn, func(*grpc.Server)) {
	listener := orPanic(net.Listen("tcp", "127.0.0.1:0"))
	conn := orPanic(grpc.NewClient(listener.Addr().String(), protocol.DialOptions(1<<20)...))
	return conn, func(server *grpc.Server) {
		served := make(chan error)
		go func() { served <- server.Serve(listener) }()
		t.Cleanup(func() {
			server.Stop()
			_ = conn.Close()
			<-served
		})
	}
}

type panickingBroker struct{ hostcore.Broker }

func (panickingBroker) Audit(_ hostcore.Caller, _, subject string, _ func(hostcore.Tx) error) error {
	panic(subject)
}

func TestAPanicFailsOnlyThePluginsRequest(t *testing.T) {
	p := sdk.New("p")
	sdk.AddTool(p, sdk.Tool{Name: "try"}, func(ctx context.Context, _ struct{}) (string, error) {
		crashed := sdk.Audit(ctx, "read", "a secret")
		_, err := sdk.Apply(ctx, sdk.Put("next", []byte("works")))
		return sdk.Code(crashed) + " " + sdk.Message(crashed), err
	})
	toPlugin, servePlugin := connect(t)
	toHost, serveHost := connect(t)
	server := grpc.NewServer()
	pb.RegisterPluginServer(server, p.Service(toHost, slog.New(slog.DiscardHandler)))
	servePlugin(server)
	var log bytes.Buffer
	state := newTestState(t, panickingBroker{})
	in := hostcore.NewInstance(state, orPanic(hostcore.Describe(t.Context(), toPlugin)), toPlugin)
	serveHost(in.NewHostServer(1<<20, containPanics(zerolog.New(&log))))
	orPanic(0, in.Start(t.Context(), func(func(hostcore.Tx) error) error { return nil }))

	result := string(orPanic(in.CallTool(t.Context(), hostcore.Caller{Kind: protocol.Owner}, "try", []byte("{}"), nil)))
	id := regexp.MustCompile(`INTERNAL .*(err_\w+)`).FindStringSubmatch(result)
	if id == nil || !strings.Contains(log.String(), id[1]) || strings.Contains(result+log.String(), "a secret") {
		t.Fatalf("the plugin got %s, and the log has %s", result, &log)
	}
}
