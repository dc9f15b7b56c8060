package api

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"strings"
	"sync"

	"github.com/coder/websocket"
	"google.golang.org/protobuf/proto"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/hostcore"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// RunCommand carries the messages of the plugin contract's RunCommand. It is a WebSocket because both ends
// send throughout, which proxies do not allow a plain request. The broker's last message is always an exit.
var RunCommand = Route[None, None]{
	Pattern: "GET /v1/plugins/{plugin}/command", ID: "runCommand", Status: http.StatusSwitchingProtocols,
	Summary: "Run one of a plugin's commands, over a WebSocket", serve: serveCommand,
}

func serveCommand(r *request, _ None) (None, error) {
	if !strings.EqualFold(r.Header.Get("Upgrade"), "websocket") {
		return None{}, fault.New(fault.InvalidArgument, "This route takes a WebSocket.")
	}
	// A browser sends the owner's cookie with a WebSocket, and no CSRF token.
	if r.Header.Get("Origin") != "" {
		return None{}, fault.New(fault.Forbidden, "A web page cannot run commands.")
	}
	conn, err := websocket.Accept(r.w, r.Request, nil)
	if err != nil {
		return None{}, nil // Accept has answered
	}
	conn.SetReadLimit(protocol.MaxCommandMessage)
	ctx, cancel := context.WithCancel(r.Context())
	// The connection is always being read, so that a user who leaves ends the command.
	inputs := make(chan *pb.CommandInput)
	var reading sync.WaitGroup
	defer reading.Wait()
	defer cancel()
	defer keepPinging(ctx, conn, r.api.KeepAlive)()
	defer conn.CloseNow()
	reading.Go(func() {
		defer cancel()
		for input := new(pb.CommandInput); receive(ctx, conn, input) == nil; input = new(pb.CommandInput) {
			select {
			case inputs <- input:
			case <-ctx.Done():
			}
		}
	})
	next := func(ctx context.Context) (*pb.CommandInput, error) {
		select {
		case input := <-inputs:
			return input, nil
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
	exit := &pb.CommandExit{}
	terminal := func(ctx context.Context, output *pb.CommandOutput) (*pb.LocalReply, error) {
		if output.GetExit() != nil {
			exit = output.GetExit()
			return nil, nil
		}
		if err := send(ctx, conn, output); err != nil {
			return nil, err
		}
		if output.GetRequest() == nil {
			return nil, nil
		}
		input, err := next(ctx)
		return input.GetReply(), err
	}
	first, err := next(ctx)
	if err == nil {
		err = r.admin.RunCommand(ctx, r.PathValue("plugin"), first.GetStart(), terminal)
	}
	if err != nil {
		exit = &pb.CommandExit{Status: 1, Message: fault.Public(ctx, err).Error()}
	}
	// The user's end hangs up once it has read everything. Before that, it may still reply to the last request.
	for err = send(ctx, conn, &pb.CommandOutput{Output: &pb.CommandOutput_Exit{Exit: exit}}); err == nil; {
		_, err = next(ctx)
	}
	return None{}, nil
}

func send(ctx context.Context, conn *websocket.Conn, message proto.Message) error {
	encoded, err := proto.Marshal(message)
	if err != nil {
		return err
	}
	return conn.Write(ctx, websocket.MessageBinary, encoded)
}

func receive(ctx context.Context, conn *websocket.Conn, message proto.Message) error {
	_, encoded, err := conn.Read(ctx)
	if err != nil {
		return err
	}
	return proto.Unmarshal(encoded, message)
}

var errCommandCut = errors.New("the broker stopped or hung up during the command, which may have done part of its work")

// RunCommand runs a plugin's command, and gives terminal all its output, of which the last is its exit.
func (c Client) RunCommand(
	ctx context.Context, plugin string, start *pb.CommandStart, terminal hostcore.Terminal,
) error {
	conn, err := c.dialCommand(ctx, plugin)
	if err != nil {
		return err
	}
	defer conn.CloseNow()
	conn.SetReadLimit(protocol.MaxCommandMessage)
	// If a send fails, the next receive does.
	_ = send(ctx, conn, &pb.CommandInput{Input: &pb.CommandInput_Start{Start: start}})
	for {
		output := &pb.CommandOutput{}
		if receive(ctx, conn, output) != nil {
			return errCommandCut
		}
		reply, err := terminal(ctx, output)
		if err != nil || output.GetExit() != nil {
			return err
		}
		if output.GetRequest() != nil {
			_ = send(ctx, conn, &pb.CommandInput{Input: &pb.CommandInput_Reply{Reply: reply}})
		}
	}
}

func (c Client) dialCommand(ctx context.Context, plugin string) (*websocket.Conn, error) {
	_, path, _ := strings.Cut(strings.Replace(RunCommand.Pattern, "{plugin}", url.PathEscape(plugin), 1), " ")
	//nolint:bodyclose // Dial does
	conn, resp, err := websocket.Dial(ctx, "http://localhost"+path,
		&websocket.DialOptions{HTTPClient: &http.Client{Transport: c}})
	if failure, ok := errors.AsType[*url.Error](err); ok {
		return nil, failure.Err
	}
	switch {
	case err == nil || resp == nil:
		return conn, err
	case resp.StatusCode == http.StatusNotFound:
		return nil, errors.New("the running broker is older than this nexusd; restart it")
	}
	return nil, fault.FromResponse(resp)
}
