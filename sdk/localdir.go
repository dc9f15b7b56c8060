package sdk

import (
	"cmp"
	"errors"
	"io"
	"io/fs"
	"path"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// batchRequests keeps a batch short, so that the user can interrupt the command soon after.
const batchRequests = 500

// Dir is a folder on the user's machine, as an fs.FS. No name or link leads out of it.
type Dir struct {
	// Path is its absolute path there, without links.
	Path string

	terminal *Terminal
	typed    string

	mu sync.Mutex
	// ahead is what is left of ReadAhead's names, and fetched has the replies for the first of them.
	ahead   []string
	fetched []*pb.LocalReply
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
	if err := file.fetch(d.askAhead); err != nil {
		return nil, err
	}
	return file, nil
}

// ReadAhead says that these files will be opened next, in this order, although some may be skipped. Open then
// fetches many small ones in one round trip, and holds up to 1 MiB of them.
func (d *Dir) ReadAhead(names []string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.ahead, d.fetched = slices.Clone(names), nil
}

// askAhead asks for the first part of a file.
func (d *Dir) askAhead(request *pb.LocalRequest) (_ *pb.LocalReply, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	skipped := slices.Index(d.ahead, string(request.Name))
	if skipped < 0 {
		return d.terminal.ask(request)
	}
	d.ahead, d.fetched = d.ahead[skipped:], d.fetched[min(skipped, len(d.fetched)):]
	if len(d.fetched) == 0 {
		var reads []*pb.LocalRequest
		for _, name := range d.ahead[:min(len(d.ahead), batchRequests)] {
			reads = append(reads, &pb.LocalRequest{Name: []byte(name)})
		}
		if d.fetched, err = d.askFirst(reads); err != nil {
			return nil, err
		}
	}
	reply := d.fetched[0]
	d.ahead, d.fetched = d.ahead[1:], d.fetched[1:]
	return reply, errorOf(request, reply)
}

// askFirst returns the replies to as many of the requests as one round trip takes, which is one at least.
func (d *Dir) askFirst(requests []*pb.LocalRequest) ([]*pb.LocalReply, error) {
	n := 0
	for size := 0; n < min(len(requests), batchRequests) && size < protocol.CommandBatch; n++ {
		size += proto.Size(requests[n])
	}
	reply, err := d.terminal.ask(&pb.LocalRequest{Kind: pb.LocalRequest_KIND_BATCH, Path: d.typed, Batch: requests[:n]})
	if replies := reply.GetBatch(); len(replies) > 0 && len(replies) <= n {
		return replies, nil
	}
	return nil, cmp.Or(err, errors.New("the reply does not match the batch"))
}

// change makes the requests, and returns each one's error. What was read ahead may then be out of date.
func (d *Dir) change(requests ...*pb.LocalRequest) (errs []error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.fetched = nil
	for len(errs) < len(requests) {
		replies, err := d.askFirst(requests[len(errs):])
		if err != nil {
			return append(errs, slices.Repeat([]error{err}, len(requests)-len(errs))...)
		}
		for _, reply := range replies {
			errs = append(errs, errorOf(requests[len(errs)], reply))
		}
	}
	return errs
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
	return d.change(&pb.LocalRequest{Kind: pb.LocalRequest_KIND_MAKE_DIR, Name: []byte(name)})[0]
}

// WriteFile creates or replaces a file, and the folders above it. modified may be zero. No part of the name
// may start with a dot, or hold a backslash or a control character.
func (d *Dir) WriteFile(name string, data []byte, modified time.Time) error {
	return d.WriteFiles([]DirFile{{name, data, modified}})[0]
}

// DirFile has the arguments of one WriteFile.
type DirFile struct {
	Name     string
	Data     []byte
	Modified time.Time
}

// WriteFiles is WriteFile for each of the files in turn, with many small ones to a round trip.
// It returns each file's error, or nil, at that file's index.
func (d *Dir) WriteFiles(files []DirFile) []error {
	var writes []*pb.LocalRequest
	var fileOf []int
	for i, file := range files {
		var nanos int64
		if !file.Modified.IsZero() {
			nanos = file.Modified.UnixNano()
		}
		for offset := 0; offset == 0 || offset < len(file.Data); offset += protocol.CommandPart {
			fileOf = append(fileOf, i)
			writes = append(writes, &pb.LocalRequest{
				Kind: pb.LocalRequest_KIND_WRITE, Name: []byte(file.Name), Offset: int64(offset),
				Data: file.Data[offset:min(offset+protocol.CommandPart, len(file.Data))], ModifiedUnixNanos: nanos,
			})
		}
	}
	errs := make([]error, len(files))
	for i, err := range d.change(writes...) {
		errs[fileOf[i]] = cmp.Or(errs[fileOf[i]], err)
	}
	return errs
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
