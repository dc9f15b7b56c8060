package plugincmd

import (
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"
	"unicode"
	"unicode/utf8"

	"google.golang.org/protobuf/proto"

	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// entriesPerReply keeps a list within a message.
const entriesPerReply = 1000

const (
	errBadName    = refusal(`a name in a folder is relative, and has no part that is empty, "." or ".."`)
	errUnsafeName = refusal("a plugin may write no hidden name, and none with a backslash or control character")
	errSpecial    = refusal("it is not a regular file")
	errLink       = refusal("a plugin may not write through a link")
)

// folder is one that the user named. os.Root keeps every name and link within it.
type folder struct {
	path     string
	writable bool
	root     *os.Root
	// entries are those of the folder listed, which comes in several replies.
	listed  string
	entries []fs.DirEntry
}

func (f *folder) close() {
	if f.root != nil {
		_ = f.root.Close() // it holds nothing unwritten
	}
}

func (f *folder) serve(_ context.Context, request *pb.LocalRequest) (*pb.LocalReply, error) {
	if request.GetKind() != pb.LocalRequest_KIND_BATCH {
		return f.serveOne(request)
	}
	replies, size := &pb.LocalReply{}, 0
	for _, request := range request.GetBatch() {
		reply := replyOrFailure(f.serveOne(request))
		replies.Batch = append(replies.Batch, reply)
		if size += proto.Size(&pb.LocalReply{Batch: []*pb.LocalReply{reply}}); size >= protocol.CommandBatch {
			break
		}
	}
	return replies, nil
}

func (f *folder) serveOne(request *pb.LocalRequest) (*pb.LocalReply, error) {
	name := string(request.GetName())
	switch kind := request.GetKind(); {
	case kind == pb.LocalRequest_KIND_OPEN:
		return f.open()
	case f.root == nil || request.GetOffset() < 0:
	case !fs.ValidPath(strings.ToValidUTF8(name, "?")): // a name on disk need not be UTF-8
		return nil, errBadName
	case kind == pb.LocalRequest_KIND_READ:
		return f.read(name, request.GetOffset())
	case kind == pb.LocalRequest_KIND_LIST:
		return f.list(name, request.GetOffset())
	case kind == pb.LocalRequest_KIND_MAKE_DIR && f.writable:
		if err := f.checkWrite(name); err != nil {
			return nil, err
		}
		return &pb.LocalReply{}, f.root.MkdirAll(name, 0o700)
	case kind == pb.LocalRequest_KIND_WRITE && f.writable:
		return &pb.LocalReply{}, f.write(name, request)
	}
	return nil, errNotAllowed
}

func (f *folder) open() (_ *pb.LocalReply, err error) {
	if f.root != nil {
		return &pb.LocalReply{Data: []byte(f.root.Name())}, nil
	}
	if f.writable {
		err = os.MkdirAll(f.path, 0o700)
	} else {
		_, err = os.Lstat(f.path + string(filepath.Separator)) // so that it may be a link, but no file
	}
	if err != nil {
		return nil, err
	}
	dir, err := filepath.Abs(f.path)
	if err == nil {
		dir, err = filepath.EvalSymlinks(dir)
	}
	if err == nil {
		f.root, err = os.OpenRoot(dir)
	}
	return &pb.LocalReply{Data: []byte(dir)}, err
}

// openFile opens a regular file or a folder. It does not wait for the other end of a pipe.
func (f *folder) openFile(name string, flag int) (*os.File, fs.FileInfo, error) {
	file, err := f.root.OpenFile(name, flag|syscall.O_NONBLOCK, 0o600)
	if err != nil {
		return nil, nil, err
	}
	info, err := file.Stat()
	if err == nil && !info.Mode().IsRegular() && !info.IsDir() {
		err = errSpecial
	}
	if err != nil {
		return nil, nil, cmp.Or(err, file.Close())
	}
	return file, info, nil
}

func (f *folder) read(name string, offset int64) (*pb.LocalReply, error) {
	file, info, err := f.openFile(name, os.O_RDONLY)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	reply := &pb.LocalReply{Files: []*pb.LocalFile{describe(info)}}
	if !info.IsDir() {
		reply.Data, err = io.ReadAll(io.NewSectionReader(file, offset, protocol.CommandPart))
		reply.More = len(reply.Data) == protocol.CommandPart
	}
	return reply, err
}

func (f *folder) list(name string, offset int64) (*pb.LocalReply, error) {
	if offset == 0 || name != f.listed {
		dir, _, err := f.openFile(name, os.O_RDONLY)
		if err != nil {
			return nil, err
		}
		defer dir.Close()
		entries, err := dir.ReadDir(-1)
		if err != nil {
			return nil, err
		}
		slices.SortFunc(entries, func(a, b fs.DirEntry) int { return strings.Compare(a.Name(), b.Name()) })
		f.listed, f.entries = name, entries
	}
	rest := f.entries[min(offset, int64(len(f.entries))):]
	reply := &pb.LocalReply{More: len(rest) > entriesPerReply}
	for _, entry := range rest[:min(len(rest), entriesPerReply)] {
		file := &pb.LocalFile{Name: []byte(entry.Name()), Kind: kindOf(entry.Type())}
		if info, err := entry.Info(); err == nil { // otherwise reading it says what is wrong
			file = describe(info)
		}
		reply.Files = append(reply.Files, file)
	}
	return reply, nil
}

func describe(info fs.FileInfo) *pb.LocalFile {
	return &pb.LocalFile{
		Name: []byte(info.Name()), Kind: kindOf(info.Mode()), Size: info.Size(),
		ModifiedUnixNanos: info.ModTime().UnixNano(),
	}
}

func kindOf(mode fs.FileMode) pb.LocalFile_Kind {
	switch mode.Type() {
	case 0:
		return pb.LocalFile_KIND_REGULAR
	case fs.ModeDir:
		return pb.LocalFile_KIND_DIR
	case fs.ModeSymlink:
		return pb.LocalFile_KIND_LINK
	}
	return pb.LocalFile_KIND_OTHER
}

// checkWrite keeps a plugin from hidden files, such as .git/config and .bashrc, by which it could run a program as the
// user. A link could lead to one.
func (f *folder) checkWrite(name string) error {
	if !utf8.ValidString(name) || strings.Contains("/"+name, "/.") ||
		strings.ContainsFunc(name, func(r rune) bool { return unicode.IsControl(r) || r == '\\' }) {
		return errUnsafeName
	}
	for ; name != "."; name = path.Dir(name) {
		if info, err := f.root.Lstat(name); err == nil && info.Mode().Type() == fs.ModeSymlink {
			return errLink
		}
	}
	return nil
}

func (f *folder) write(name string, request *pb.LocalRequest) error {
	if err := f.checkWrite(name); err != nil {
		return err
	}
	file, info, err := f.openFile(name, os.O_WRONLY|os.O_CREATE)
	if errors.Is(err, fs.ErrNotExist) {
		if err = f.root.MkdirAll(path.Dir(name), 0o700); err == nil {
			file, info, err = f.openFile(name, os.O_WRONLY|os.O_CREATE)
		}
	}
	if err != nil {
		return err
	}
	if info.Mode()&0o111 != 0 {
		// What a plugin wrote must not be a program. Some file systems give every file one mode, and refuse this.
		_ = file.Chmod(info.Mode().Perm() &^ 0o111)
	}
	if request.GetOffset() == 0 && info.Size() > 0 {
		err = file.Truncate(0)
	}
	if err == nil {
		_, err = file.WriteAt(request.GetData(), request.GetOffset())
	}
	if err := cmp.Or(err, file.Close()); err != nil || request.GetModifiedUnixNanos() == 0 {
		return err
	}
	modified := time.Unix(0, request.GetModifiedUnixNanos())
	return f.root.Chtimes(name, modified, modified)
}
