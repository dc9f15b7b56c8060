package pluginhost

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"strconv"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/hostcore"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

const (
	turnService = "nexusd.Turns"
	// handleHeader says to which turn a call between two hosts belongs.
	handleHeader = "nexusd-handle"
)

// turnRequest asks the leader for a turn, which lasts as long as its stream.
type turnRequest struct {
	From   cluster.ID `json:"from"`
	Plugin string     `json:"plugin"`
	Kind   workKind   `json:"kind"`
	Handle uint64     `json:"handle"`
	// Digest is that of the manifest which the borrower has. It gets the process's own if that differs.
	Digest string `json:"digest"`
}

// borrowedTurn is a turn with a process of the leader's.
type borrowedTurn struct {
	instance  *hostcore.Instance
	intercept hostcore.Interceptor
}

// acquire returns a turn with the process that takes calls, on whichever broker that runs.
func (p *plugin) acquire(ctx context.Context, kind workKind) (t turn, err error) {
	if p.host.opts.Cluster == nil {
		return p.acquireHere(ctx, kind)
	}
	err = p.host.atLeader(ctx, func() (err error) {
		t, err = p.acquireHere(ctx, kind)
		return err
	}, func(leader *grpc.ClientConn) (err error) {
		t, err = p.borrowTurn(ctx, leader, kind)
		return err
	})
	return t, err
}

// borrowTurn runs nothing yet, so whatever goes wrong with the leader here, the next one can be asked.
func (p *plugin) borrowTurn(ctx context.Context, leader *grpc.ClientConn, kind workKind) (_ turn, err error) {
	h, declaration := p.host, p.version.Load().Declaration
	handle := rand.Uint64() | 1 //nolint:gosec // it only must not repeat, nor be zero
	lasting, end := context.WithCancel(ctx)
	defer func() {
		if err != nil {
			end()
		}
	}()
	var granted reply
	stream, err := leader.NewStream(lasting, bothWays(), "/"+turnService+"/Take")
	if err != nil ||
		sendJSON(stream, turnRequest{h.opts.Cluster.Self(), p.name, kind, handle, declaration.Digest()}) != nil ||
		receiveJSON(stream, &granted) != nil {
		return turn{}, errNotLeading
	}
	var manifest []byte
	if err := granted.into(&manifest); err != nil {
		return turn{}, err
	}
	if manifest != nil { // an upgrade is under way, of the plugin or of the brokers
		if declaration, err = declare(manifest); err != nil {
			return turn{}, err
		}
	}
	instance := hostcore.Borrow(p.state, declaration, turnConn{leader, handle}, handle)
	h.borrowed.Store(handle, borrowedTurn{instance, containPanics(p.log)})
	requests, endRequests := context.WithCancel(context.Background())
	var watching sync.WaitGroup
	if kind == requestWork {
		watching.Go(func() {
			if receiveJSON(stream, &reply{}) == nil { // the process is being replaced
				endRequests()
			}
		})
		watching.Go(func() {
			select {
			case <-h.longRequests.Done():
				if clock.Sleep(lasting, requestTimeout) {
					endRequests()
				}
			case <-lasting.Done():
			}
		})
	}
	return turn{instance: instance, requests: requests, giveBack: func() {
		h.borrowed.Delete(handle)
		end()
		watching.Wait()
		endRequests()
	}}, nil
}

func declare(encoded []byte) (*hostcore.Declaration, error) {
	manifest := &pb.Manifest{}
	if err := proto.Unmarshal(encoded, manifest); err != nil {
		return nil, err
	}
	return hostcore.Declare(manifest)
}

// lendTurn holds a turn for another broker, until that one ends the stream.
func (h *Host) lendTurn(ctx context.Context, stream grpc.ServerStream) error {
	h.lending.Add(1)
	defer h.lending.Add(-1)
	var request turnRequest
	if err := receiveJSON(stream, &request); err != nil {
		return err
	}
	borrower, err := h.peers.to(request.From)
	if err != nil {
		return err
	}
	for _, waits := h.switching.Load(request.Plugin); waits && clock.Sleep(ctx, idlePoll); {
		_, waits = h.switching.Load(request.Plugin)
	}
	var t turn
	if p, _ := h.find(request.Plugin); p != nil {
		t, err = p.acquireHere(ctx, request.Kind)
	} else if err = errNotLeading; h.leads() {
		err = fault.New(fault.PluginUnavailable, "The plugin %s is not installed.", request.Plugin)
	}
	if err != nil {
		return sendJSON(stream, replyOf(ctx, nil, err))
	}
	defer t.release()
	defer t.instance.Lend(request.Handle, turnConn{borrower, request.Handle})()
	h.lent.Store(request.Handle, t.process.conn)
	defer h.lent.Delete(request.Handle)
	var manifest []byte
	if t.instance.Digest() != request.Digest {
		manifest, err = proto.Marshal(t.instance.Manifest)
	}
	if err := sendJSON(stream, replyOf(ctx, manifest, err)); err != nil {
		return err
	}
	select {
	case <-t.requests.Done():
		_ = sendJSON(stream, reply{}) // a borrower that is gone needs no telling
	case <-ctx.Done():
	}
	<-ctx.Done()
	return nil
}

// turnConn names a turn in each call to another host.
type turnConn struct {
	conn   *grpc.ClientConn
	handle uint64
}

func (c turnConn) name(ctx context.Context) context.Context {
	return metadata.AppendToOutgoingContext(ctx, handleHeader, strconv.FormatUint(c.handle, 10))
}

func (c turnConn) Invoke(ctx context.Context, method string, in, out any, opts ...grpc.CallOption) error {
	return c.conn.Invoke(c.name(ctx), method, in, out, opts...)
}

func (c turnConn) NewStream(
	ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption,
) (grpc.ClientStream, error) {
	return c.conn.NewStream(c.name(ctx), desc, method, opts...)
}

func handleOf(stream grpc.ServerStream) (handle uint64) {
	for _, text := range metadata.ValueFromIncomingContext(stream.Context(), handleHeader) {
		handle, _ = strconv.ParseUint(text, 10, 64) // no turn has zero
	}
	return handle
}

// relayCall joins a borrower's call to the process of its turn.
func (h *Host) relayCall(borrower grpc.ServerStream, method string) error {
	conn, lent := h.lent.Load(handleOf(borrower))
	if !lent {
		return protocol.Encode(errRequestCancelled)
	}
	process, err := conn.(*grpc.ClientConn).NewStream(borrower.Context(), bothWays(), method)
	if err != nil {
		return err
	}
	// It ends with the borrower's stream, so only after this handler. Close waits for it.
	h.relaying.Go(func() {
		if errors.Is(copyMessages(process, borrower), io.EOF) {
			_ = process.CloseSend() // it never fails
		}
	})
	if err := copyMessages(borrower, process); !errors.Is(err, io.EOF) {
		return err
	}
	return nil
}

func copyMessages(to, from messages) (err error) {
	for err == nil {
		message := &emptypb.Empty{} // it keeps the fields of any message
		if err = from.RecvMsg(message); err == nil {
			err = to.SendMsg(message)
		}
	}
	return err
}

// serveLender serves what the leader's process asks for a caller of this broker.
func (h *Host) serveLender(stream grpc.ServerStream) error {
	found, _ := h.borrowed.Load(handleOf(stream))
	t, _ := found.(borrowedTurn)
	return t.instance.ServeLender(stream, t.intercept)
}
