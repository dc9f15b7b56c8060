package plugincmd

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/hostcore"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// refusal is a request that the plugin may not make.
type refusal string

func (r refusal) Error() string { return string(r) }

const (
	errNotNamed   = refusal("the user has not named that path")
	errNotAllowed = refusal("the command may not do that with this path, or has not opened it")
)

// namedPath is a file or folder that the user named.
type namedPath interface {
	serve(context.Context, *pb.LocalRequest) (*pb.LocalReply, error)
	close()
}

// namedPaths has them by the text that the plugin gets, in which JSON has replaced what is not UTF-8.
type namedPaths map[string]named

type named struct {
	namedPath
	kind, typed string
}

// allow lets the plugin reach the value's paths, if it has any.
func (n namedPaths) allow(v *value) error {
	if hostcore.PathKind(v.Parameter) == "" {
		return nil
	}
	for _, item := range v.items {
		next := named{kind: v.GetType(), typed: item.(string)}
		key := string([]rune(next.typed))
		if other, ok := n[key]; ok && (other.kind != next.kind || other.typed != next.typed) {
			return fmt.Errorf("%q is given for two different purposes", next.typed)
		}
		switch next.kind {
		case protocol.InputFile:
			next.namedPath = &inputFile{path: next.typed}
		case protocol.OutputFile:
			next.namedPath = &outputFile{path: next.typed}
		default:
			next.namedPath = &folder{path: next.typed, writable: next.kind == protocol.OutputDir}
		}
		n[key] = next
	}
	return nil
}

func (n namedPaths) serve(ctx context.Context, request *pb.LocalRequest) (*pb.LocalReply, error) {
	path, ok := n[request.GetPath()]
	if !ok {
		return nil, errNotNamed
	}
	return path.serve(ctx, request)
}

func (n namedPaths) close() {
	for _, path := range n {
		path.close()
	}
}

// inputFile is read in order, so that it may be a pipe.
type inputFile struct {
	path string
	file *os.File
}

func (f *inputFile) serve(ctx context.Context, request *pb.LocalRequest) (reply *pb.LocalReply, err error) {
	switch {
	case request.GetKind() == pb.LocalRequest_KIND_OPEN:
		f.close()
		f.file, err = cliutil.Interruptible(ctx, func() (*os.File, error) { return os.Open(f.path) })
		return &pb.LocalReply{}, err
	case request.GetKind() == pb.LocalRequest_KIND_READ && f.file != nil:
		return readPart(ctx, f.file)
	}
	return nil, errNotAllowed
}

func (f *inputFile) close() {
	if f.file != nil {
		_ = f.file.Close() // it was only read
	}
}

// outputFile is a new file, which is removed unless the plugin says that it is whole.
type outputFile struct {
	path string
	file *os.File // while it is not whole
}

func (f *outputFile) serve(_ context.Context, request *pb.LocalRequest) (_ *pb.LocalReply, err error) {
	switch kind := request.GetKind(); {
	case kind == pb.LocalRequest_KIND_OPEN && f.file == nil:
		f.file, err = os.OpenFile(f.path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	case kind == pb.LocalRequest_KIND_WRITE && f.file != nil:
		if _, err = f.file.Write(request.GetData()); err != nil {
			f.close()
		}
	case kind == pb.LocalRequest_KIND_KEEP && f.file != nil:
		if err = errors.Join(f.file.Sync(), f.file.Close()); err == nil {
			f.file = nil
		}
	default:
		err = errNotAllowed
	}
	return &pb.LocalReply{}, err
}

func (f *outputFile) close() {
	if f.file != nil {
		// The command has failed, and says why.
		_ = f.file.Close()
		_ = os.Remove(f.path)
		f.file = nil
	}
}
