package hostcore

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/nexusd/nexusd/internal/fault"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// Borrow returns an Instance for one call to a process that another broker runs, and lends under this handle. The
// caller stays on this broker, and so do the services that the process uses for them.
func Borrow(state *State, d *Declaration, conn grpc.ClientConnInterface, handle uint64) *Instance {
	in := NewInstance(state, d, conn)
	in.borrowedAs = handle
	return in
}

// Lend passes the process's requests that have this handle to a borrower's ServeLender, until end.
func (in *Instance) Lend(handle uint64, borrower grpc.ClientConnInterface) (end func()) {
	in.borrowers.Store(handle, borrower)
	return func() { in.borrowers.Delete(handle) }
}

// serveOrPass serves a request here, unless its handle is lent.
func (in *Instance) serveOrPass(ctx context.Context, method string, request any, serve grpc.UnaryHandler) (any, error) {
	borrower, lent := in.borrowers.Load(request.(interface{ GetHandle() uint64 }).GetHandle())
	if !lent {
		return serve(ctx, request)
	}
	answer := &emptypb.Empty{} // it keeps the fields of any message
	if err := borrower.(grpc.ClientConnInterface).Invoke(ctx, method, request, answer); err != nil {
		return nil, protocol.Decode(ctx, err)
	}
	if allowed, ok := request.(*pb.Subscription); ok {
		in.subscribe(allowed.GetPatterns())
	}
	return answer, nil
}

// ServeLender serves one request of the Host service to a borrowed Instance, which is nil once its call has ended.
func (in *Instance) ServeLender(stream grpc.ServerStream, interceptor Interceptor) error {
	if in == nil {
		return protocol.Encode(errExpiredHandle)
	}
	name, _ := grpc.MethodFromServerStream(stream)
	for _, method := range pb.Host_ServiceDesc.Methods {
		if name != "/"+pb.Host_ServiceDesc.ServiceName+"/"+method.MethodName {
			continue
		}
		server := hostServer{State: in.state, in: in}
		answer, err := method.Handler(server, stream.Context(), stream.RecvMsg, in.intercept(interceptor))
		if err != nil {
			return err
		}
		return stream.SendMsg(answer)
	}
	return protocol.Encode(fault.New(fault.Unavailable, "This broker is too old for %s. Upgrade them all.", name))
}
