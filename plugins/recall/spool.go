package recall

import (
	"cmp"
	"context"
	"io"
	"os"
	"sync"

	"github.com/nexusd/nexusd/sdk"
)

const (
	// maxSpool bounds an upload or a zip that is imported, in bytes.
	maxSpool = 2 << 30
	// spoolRoom bounds all spools together. A user gets no more of it than stays free.
	spoolRoom = 8 << 30
)

var (
	errSpoolFull = sdk.Errorf(sdk.TooLarge, "It is over %d GiB. Import its folders one by one.", maxSpool>>30)
	errNoRoom    = sdk.Errorf(sdk.QuotaExceeded, "Uploads and zips have taken the room that is kept for them. "+
		"Try again in an hour, or import or export a folder with nexusd recall.")
)

// spools counts the bytes that each user has in spools.
type spools struct {
	// room replaces spoolRoom in tests.
	room int64

	mu    sync.Mutex
	total int64
	held  map[string]int64
}

// count adds to what a user holds, and reports whether there was room. There always is for less.
func (s *spools) count(userID string, more int64) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if more > 0 && s.held[userID]+more > cmp.Or(s.room, spoolRoom)-s.total-more {
		return false
	}
	if s.held == nil {
		s.held = map[string]int64{}
	}
	s.total += more
	if s.held[userID] += more; s.held[userID] == 0 {
		delete(s.held, userID)
	}
	return true
}

// spool is a file on the broker's disk that has no name, so that not even a crash leaves it behind.
type spool struct {
	file   *os.File
	size   int64
	all    *spools
	userID string
}

func (s *spools) open(ctx context.Context) (*spool, error) {
	if err := os.MkdirAll(sdk.CacheDir(ctx), 0o700); err != nil {
		return nil, err
	}
	file, err := os.CreateTemp(sdk.CacheDir(ctx), "spool-*")
	if err != nil {
		return nil, err
	}
	if err := os.Remove(file.Name()); err != nil {
		_ = file.Close() // it is empty
		return nil, err
	}
	return &spool{file: file, all: s, userID: sdk.UserID(ctx)}, nil
}

func (s *spool) WriteAt(p []byte, offset int64) (int, error) {
	more := max(offset+int64(len(p))-s.size, 0)
	if !s.all.count(s.userID, more) {
		return 0, errNoRoom
	}
	s.size += more
	n, err := s.file.WriteAt(p, offset)
	if err != nil {
		err = sdk.Errorf(sdk.DiskFull, "The broker could not keep the file: %v.", err)
	}
	return n, err
}

func (s *spool) Write(p []byte) (int, error) { return s.WriteAt(p, s.size) }

func (s *spool) ReadAt(p []byte, offset int64) (int, error) { return s.file.ReadAt(p, offset) }

// drop frees the disk. It must be called once.
func (s *spool) drop() {
	_ = s.file.Close() // its bytes are not needed
	s.all.count(s.userID, -s.size)
}

func (s *spool) fill(content io.Reader) error {
	size, err := io.Copy(s, io.LimitReader(content, maxSpool+1))
	if size > maxSpool {
		return errSpoolFull
	}
	return err
}
