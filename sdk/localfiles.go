package sdk

import (
	"bufio"
	"cmp"
	"io"
	"io/fs"

	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// The types of the arguments and flags that name something on the user's machine. Each holds the path as it was
// typed. A command reaches these paths through its Terminal, and no others.
type (
	// InputFile is a file for Terminal.Open. Its placeholder is FILE, or ends in _FILE.
	InputFile string
	// OutputFile is a new file for Terminal.Create. Its placeholder is that of an InputFile.
	OutputFile string
	// InputDir is a folder for Terminal.OpenDir. Its placeholder is DIR, or ends in _DIR.
	InputDir string
	// OutputDir is a folder for Terminal.CreateDir. Its placeholder is that of an InputDir.
	OutputDir string
)

// localError is a failure on the user's machine.
type localError struct{ code, message string }

func (e localError) Error() string { return e.message }

func (e localError) Is(target error) bool {
	return target == map[string]error{
		NotFound: fs.ErrNotExist, Conflict: fs.ErrExist, Forbidden: fs.ErrPermission,
	}[e.code]
}

// ask sends a request and waits for its reply, whose error it returns too.
func (t *Terminal) ask(request *pb.LocalRequest) (*pb.LocalReply, error) {
	t.asking.Lock()
	defer t.asking.Unlock()
	if err := t.send(&pb.CommandOutput{Output: &pb.CommandOutput_Request{Request: request}}); err != nil {
		return nil, err
	}
	input, err := t.stream.Recv()
	if err != nil {
		return nil, err
	}
	return input.GetReply(), errorOf(request, input.GetReply())
}

func errorOf(request *pb.LocalRequest, reply *pb.LocalReply) error {
	if reply.GetError() == nil {
		return nil
	}
	err := localError{reply.GetError().GetCode(), reply.GetError().GetMessage()}
	if reply.GetFailedCall() == "" {
		return err
	}
	return &fs.PathError{Op: reply.GetFailedCall(), Path: cmp.Or(string(request.Name), request.Path), Err: err}
}

func (t *Terminal) open(path string) (*pb.LocalReply, error) {
	return t.ask(&pb.LocalRequest{Kind: pb.LocalRequest_KIND_OPEN, Path: path})
}

// localReader reads standard input or a file, part by part.
type localReader struct {
	terminal   *Terminal
	path, name string
	offset     int64
	unread     []byte
	more       bool
	info       *pb.LocalFile
}

// fetch gets the next part through ask.
func (r *localReader) fetch(ask func(*pb.LocalRequest) (*pb.LocalReply, error)) error {
	reply, err := ask(&pb.LocalRequest{Path: r.path, Name: []byte(r.name), Offset: r.offset})
	if err != nil {
		return err
	}
	r.unread, r.more = reply.GetData(), reply.GetMore()
	r.offset += int64(len(r.unread))
	if files := reply.GetFiles(); len(files) > 0 {
		r.info = files[0]
	}
	return nil
}

func (r *localReader) Read(p []byte) (int, error) {
	for len(r.unread) == 0 {
		if !r.more {
			return 0, io.EOF
		}
		if err := r.fetch(r.terminal.ask); err != nil {
			return 0, err
		}
	}
	n := copy(p, r.unread)
	r.unread = r.unread[n:]
	return n, nil
}

// Open returns the content of a file, which nexusd closes when the command ends.
func (t *Terminal) Open(file InputFile) (io.Reader, error) {
	if _, err := t.open(string(file)); err != nil {
		return nil, err
	}
	return &localReader{terminal: t, path: string(file), more: true}, nil
}

// Create makes a new file, has fill write it, and returns its size. It leaves a whole file or none.
// If the file is there already, the error is fs.ErrExist.
func (t *Terminal) Create(file OutputFile, fill func(io.Writer) error) (size int64, err error) {
	if _, err := t.open(string(file)); err != nil {
		return 0, err
	}
	w := bufio.NewWriterSize(partWriter(func(part []byte) error {
		size += int64(len(part))
		_, err := t.ask(&pb.LocalRequest{Kind: pb.LocalRequest_KIND_WRITE, Path: string(file), Data: part})
		return err
	}), protocol.CommandPart)
	if err := cmp.Or(fill(w), w.Flush()); err != nil {
		return 0, err
	}
	_, err = t.ask(&pb.LocalRequest{Kind: pb.LocalRequest_KIND_KEEP, Path: string(file)})
	return size, err
}
