package sdk

import (
	"bufio"
	"bytes"
	"cmp"
	"io"
	"io/fs"
	"path"
	"time"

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
	reply := input.GetReply()
	if err != nil || reply.GetError() == nil {
		return reply, err
	}
	err = localError{reply.GetError().GetCode(), reply.GetError().GetMessage()}
	if reply.GetFailedCall() != "" {
		err = &fs.PathError{Op: reply.GetFailedCall(), Path: cmp.Or(string(request.Name), request.Path), Err: err}
	}
	return reply, err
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

func (r *localReader) fetch() error {
	reply, err := r.terminal.ask(&pb.LocalRequest{Path: r.path, Name: []byte(r.name), Offset: r.offset})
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
		if err := r.fetch(); err != nil {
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

// Dir is a folder on the user's machine, as an fs.FS. No name or link leads out of it.
type Dir struct {
	// Path is its absolute path there, without links.
	Path string

	terminal *Terminal
	typed    string
}

// OpenDir returns a folder to read.
func (t *Terminal) OpenDir(dir InputDir) (*Dir, error) { return t.openDir(string(dir)) }

// CreateDir returns a folder to read and write. It creates the folder if need be.
func (t *Terminal) CreateDir(dir OutputDir) (*Dir, error) { return t.openDir(string(dir)) }

func (t *Terminal) openDir(typed string) (*Dir, error) {
	reply, err := t.open(typed)
	if err != nil {
		return nil, err
	}
	return &Dir{Path: string(reply.GetData()), terminal: t, typed: typed}, nil
}

// Open implements fs.FS.
func (d *Dir) Open(name string) (fs.File, error) {
	file := &localFile{localReader: localReader{terminal: d.terminal, path: d.typed, name: name}, dir: d}
	if err := file.fetch(); err != nil {
		return nil, err
	}
	return file, nil
}

// ReadDir implements fs.ReadDirFS.
func (d *Dir) ReadDir(name string) (entries []fs.DirEntry, err error) {
	for {
		reply, err := d.terminal.ask(&pb.LocalRequest{
			Kind: pb.LocalRequest_KIND_LIST, Path: d.typed, Name: []byte(name), Offset: int64(len(entries)),
		})
		for _, file := range reply.GetFiles() {
			entries = append(entries, fs.FileInfoToDirEntry(localInfo{file}))
		}
		if err != nil || !reply.GetMore() {
			return entries, err
		}
	}
}

// MkdirAll makes a folder, and those above it. Its name is restricted as that of WriteFile is.
func (d *Dir) MkdirAll(name string) error {
	_, err := d.terminal.ask(&pb.LocalRequest{Kind: pb.LocalRequest_KIND_MAKE_DIR, Path: d.typed, Name: []byte(name)})
	return err
}

// WriteFile creates or replaces a file, and the folders above it. modified may be zero. No part of the name
// may start with a dot, or hold a backslash or a control character.
func (d *Dir) WriteFile(name string, data []byte, modified time.Time) error {
	var nanos int64
	if !modified.IsZero() {
		nanos = modified.UnixNano()
	}
	for offset := 0; ; offset += protocol.CommandPart {
		end := min(offset+protocol.CommandPart, len(data))
		_, err := d.terminal.ask(&pb.LocalRequest{
			Kind: pb.LocalRequest_KIND_WRITE, Path: d.typed, Name: []byte(name), Offset: int64(offset),
			Data: bytes.Clone(data[offset:end]), ModifiedUnixNanos: nanos,
		})
		if err != nil || end == len(data) {
			return err
		}
	}
}

// localFile is an open file or folder of a Dir.
type localFile struct {
	localReader
	dir     *Dir
	listed  bool
	entries []fs.DirEntry
}

func (f *localFile) Stat() (fs.FileInfo, error) { return localInfo{f.info}, nil }

func (f *localFile) Close() error { return nil }

func (f *localFile) Read(p []byte) (int, error) {
	if f.info.GetKind() == pb.LocalFile_KIND_DIR {
		return 0, &fs.PathError{Op: "read", Path: f.name, Err: localError{Failed, "is a directory"}}
	}
	return f.localReader.Read(p)
}

func (f *localFile) ReadDir(n int) (entries []fs.DirEntry, err error) {
	if !f.listed {
		f.listed = true
		f.entries, err = f.dir.ReadDir(f.name)
	}
	if n <= 0 {
		n = len(f.entries)
	} else if len(f.entries) == 0 {
		return nil, cmp.Or(err, io.EOF)
	}
	n = min(n, len(f.entries))
	entries, f.entries = f.entries[:n], f.entries[n:]
	return entries, err
}

type localInfo struct{ file *pb.LocalFile }

func (i localInfo) Name() string       { return path.Base(string(i.file.GetName())) }
func (i localInfo) Size() int64        { return i.file.GetSize() }
func (i localInfo) ModTime() time.Time { return time.Unix(0, i.file.GetModifiedUnixNanos()) }
func (i localInfo) IsDir() bool        { return i.Mode().IsDir() }
func (i localInfo) Sys() any           { return nil }

func (i localInfo) Mode() fs.FileMode {
	switch i.file.GetKind() {
	case pb.LocalFile_KIND_REGULAR:
		return 0o600
	case pb.LocalFile_KIND_DIR:
		return fs.ModeDir | 0o700
	case pb.LocalFile_KIND_LINK:
		return fs.ModeSymlink
	}
	return fs.ModeIrregular
}
