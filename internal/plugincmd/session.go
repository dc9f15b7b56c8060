package plugincmd

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/termtext"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// session is one run of a command.
type session struct {
	host           Host
	cmd            *cobra.Command
	stdout, stderr textWriter
	paths          namedPaths
	// While it takes SIGPIPE, a closed pipe is an error and does not kill nexusd, which has files to remove.
	brokenPipes chan os.Signal

	untilInterrupted bool
	exit             *pb.CommandExit
}

func newSession(host Host, cmd *cobra.Command) *session {
	s := &session{
		host: host, cmd: cmd, stdout: textWriter{to: cmd.OutOrStdout()}, stderr: textWriter{to: cmd.ErrOrStderr()},
		paths: namedPaths{}, brokenPipes: make(chan os.Signal, 1),
	}
	signal.Notify(s.brokenPipes, syscall.SIGPIPE)
	return s
}

func (s *session) close() {
	s.host.ClearProgress()
	s.paths.close()
	signal.Stop(s.brokenPipes)
}

// take is the session's hostcore.Terminal.
func (s *session) take(ctx context.Context, output *pb.CommandOutput) (*pb.LocalReply, error) {
	switch output := output.GetOutput().(type) {
	case *pb.CommandOutput_Stdout:
		s.host.ClearProgress()
		return nil, s.stdout.write(output.Stdout)
	case *pb.CommandOutput_Stderr:
		s.host.ClearProgress()
		return nil, s.stderr.write(output.Stderr)
	case *pb.CommandOutput_ProgressJson:
		var p struct {
			Progress, Total float64
			Message         string
		}
		if json.Unmarshal(output.ProgressJson, &p) == nil && p.Progress >= 0 && p.Progress <= p.Total &&
			p.Total < math.MaxInt64 {
			s.host.ShowProgress(label(p.Message), int64(p.Progress), int64(p.Total))
		}
	case *pb.CommandOutput_Request:
		return replyOrFailure(s.serve(ctx, output.Request)), nil
	case *pb.CommandOutput_UntilInterrupted:
		s.untilInterrupted = true
	case *pb.CommandOutput_Exit:
		s.exit = output.Exit
	}
	return nil, nil
}

func label(text string) string { return fmt.Sprintf("%.80s", termtext.OneLine(text)) }

func (s *session) serve(ctx context.Context, request *pb.LocalRequest) (*pb.LocalReply, error) {
	switch {
	case request.GetKind() == pb.LocalRequest_KIND_READ_SECRET:
		s.host.ClearProgress()
		secret, err := s.host.ReadSecret(s.cmd, cmp.Or(label(string(request.GetName())), "Value"))
		if err == nil && len(secret) > protocol.CommandPart {
			err = fmt.Errorf("the value is over %d KiB", protocol.CommandPart>>10)
		}
		return &pb.LocalReply{Data: []byte(secret)}, err
	case request.GetKind() == pb.LocalRequest_KIND_READ && request.GetPath() == "":
		return readPart(ctx, s.cmd.InOrStdin())
	}
	return s.paths.serve(ctx, request)
}

func replyOrFailure(reply *pb.LocalReply, err error) *pb.LocalReply {
	if err == nil {
		return reply
	}
	reply = &pb.LocalReply{}
	if failed, ok := errors.AsType[*fs.PathError](err); ok {
		reply.FailedCall, err = failed.Op, failed.Err
	}
	reply.Error = &pb.Error{Code: fault.Failed, Message: strings.ToValidUTF8(err.Error(), "?")}
	_, isRefusal := errors.AsType[refusal](err)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		reply.Error.Code = fault.NotFound
	case errors.Is(err, fs.ErrExist):
		reply.Error.Code = fault.Conflict
	case errors.Is(err, fs.ErrPermission) || isRefusal:
		reply.Error.Code = fault.Forbidden
	case errors.Is(err, protocol.ErrNoValue):
		reply.Error.Code = fault.InvalidArgument
	}
	return reply
}

// outcome is the command's error, given that of its run.
func (s *session) outcome(ctx context.Context, err error) error {
	switch {
	case err != nil && ctx.Err() != nil && s.untilInterrupted:
		return nil
	case err != nil && ctx.Err() != nil:
		return context.Cause(ctx)
	case errors.Is(err, errOutputClosed):
		return &cliutil.ExitError{Status: 128 + int(syscall.SIGPIPE)} // what a shell shows for the signal
	case err != nil:
		return &cliutil.ExitError{Status: 1, Message: termtext.Printable(err.Error())}
	case s.exit.GetStatus() == 0:
		return nil
	}
	return &cliutil.ExitError{
		Status: int(min(s.exit.GetStatus(), protocol.MaxExitStatus)), Message: termtext.Printable(s.exit.GetMessage()),
	}
}

var errOutputClosed = errors.New("nothing reads the output")

// textWriter replaces control characters even in a pipe, whose other end may well be a terminal.
type textWriter struct {
	to io.Writer
	// partial is the start of a character, whose rest comes with the next write.
	partial []byte
}

func (w *textWriter) write(data []byte) error {
	w.partial = append(w.partial, data...)
	whole := len(w.partial)
	for i := max(whole-utf8.UTFMax+1, 0); i < whole; i++ {
		if !utf8.FullRune(w.partial[i:]) {
			whole = i
		}
	}
	text := termtext.Printable(string(w.partial[:whole]))
	w.partial = append(w.partial[:0], w.partial[whole:]...)
	_, err := io.WriteString(w.to, text)
	if errors.Is(err, syscall.EPIPE) {
		return errOutputClosed
	}
	return err
}
