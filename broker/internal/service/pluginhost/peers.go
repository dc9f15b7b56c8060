package pluginhost

import (
	"context"
	"crypto/tls"
	"math"
	"net"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/keepalive"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/internal/fault"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// pingInterval is the least that gRPC allows.
const pingInterval = 10 * time.Second

// peers are the gRPC connections between the hosts of a cluster. They run inside the members' own, which are
// authenticated and encrypted, and end when a member is removed.
type peers struct {
	cluster  *cluster.Cluster
	server   *grpc.Server
	accepted chan net.Conn
	closed   context.Context
	end      context.CancelFunc
	serving  sync.WaitGroup

	mu    sync.Mutex
	conns map[cluster.ID]*grpc.ClientConn
}

func openPeers(c *cluster.Cluster, serve grpc.StreamHandler) *peers {
	ps := &peers{cluster: c, accepted: make(chan net.Conn), conns: map[cluster.ID]*grpc.ClientConn{}}
	ps.closed, ps.end = context.WithCancel(context.Background())
	// The two ends of a call apply the limits on size and number.
	ps.server = grpc.NewServer(append(protocol.ServerOptions(math.MaxInt32), grpc.UnknownServiceHandler(serve),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: pingInterval / 2}),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: pingInterval, Timeout: pingInterval}))...)
	ps.serving.Go(func() { _ = ps.server.Serve(ps) }) // until close
	c.HandleStreamsFor(cluster.PluginStreams, func(ctx context.Context, _ cluster.ID, conn *tls.Conn) {
		ctx, closed := context.WithCancel(ctx)
		defer closed()
		select {
		case ps.accepted <- watchedConn{conn, closed}:
			<-ctx.Done()
		case <-ps.closed.Done():
		}
	})
	return ps
}

// watchedConn leaves the closing to the stream's handler.
type watchedConn struct {
	net.Conn
	closed func()
}

func (c watchedConn) Close() error {
	c.closed()
	return nil
}

// Accept implements net.Listener.
func (ps *peers) Accept() (net.Conn, error) {
	select {
	case conn := <-ps.accepted:
		return conn, nil
	case <-ps.closed.Done():
		return nil, net.ErrClosed
	}
}

// Addr implements net.Listener.
func (*peers) Addr() net.Addr { return &net.TCPAddr{} }

// Close implements net.Listener.
func (ps *peers) Close() error {
	ps.end()
	return nil
}

// stop ends every stream, and waits for the handlers.
func (ps *peers) stop() {
	ps.end()
	ps.mu.Lock()
	for _, conn := range ps.conns {
		_ = conn.Close() // it fails only the second time
	}
	clear(ps.conns)
	ps.mu.Unlock()
	ps.server.Stop()
	ps.serving.Wait()
}

// to returns the connection to a member, which is made when it is first used.
func (ps *peers) to(id cluster.ID) (*grpc.ClientConn, error) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	if conn := ps.conns[id]; conn != nil {
		return conn, nil
	} else if ps.closed.Err() != nil {
		return nil, net.ErrClosed
	}
	for other, conn := range ps.conns {
		if !ps.cluster.Has(other) {
			_ = conn.Close() // it fails only the second time
			delete(ps.conns, other)
		}
	}
	conn, err := grpc.NewClient("passthrough:///peer", append(protocol.DialOptions(math.MaxInt32),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			return ps.cluster.DialFor(ctx, id, cluster.PluginStreams)
		}),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: retryPause, Multiplier: 1, MaxDelay: retryPause},
			MinConnectTimeout: pingInterval,
		}),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: pingInterval, Timeout: pingInterval}))...)
	if err == nil {
		ps.conns[id] = conn
	}
	return conn, err
}

// servePeer serves every stream that another host opens.
func (h *Host) servePeer(_ any, stream grpc.ServerStream) error {
	ctx := h.opts.Log.WithContext(stream.Context())
	method, _ := grpc.MethodFromServerStream(stream)
	return fault.Contain(ctx, func() error {
		switch service, name, _ := strings.Cut(strings.TrimPrefix(method, "/"), "/"); service {
		case pb.Plugin_ServiceDesc.ServiceName:
			return h.relayCall(stream, method)
		case pb.Host_ServiceDesc.ServiceName:
			return h.serveLender(stream)
		case turnService:
			return h.lendTurn(ctx, stream)
		default:
			return h.serveOrder(ctx, stream, name)
		}
	})
}
