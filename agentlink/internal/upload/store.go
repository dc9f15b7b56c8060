// Package upload keeps track of the files that are on their way into a node's shares: what each must be, how much of
// it has arrived, and when it is given up. All of that outlasts the process.
package upload

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/agentlink/internal/share"
	"github.com/nexusd/nexusd/internal/fair"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/private"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	// Lifetime is how long an upload's link works. Its part is removed then, unless bytes are still arriving.
	Lifetime = 24 * time.Hour
	// maxUploads is the limit of unfinished uploads that credentials share.
	maxUploads = 1_000
	// maxFinished uploads are remembered, for a client that missed its answer.
	maxFinished = 1_000
	// closeAfter is how long a part stays open without a write.
	closeAfter = 10 * time.Minute

	recordSuffix = ".json"
	markSuffix   = ".mark"
)

var (
	errGone = fault.New(fault.Expired,
		"This link has taken its file, or has expired on the node. Call %s again.", wire.UploadTool)
	errTooMany = errors.New("this credential has its share of the node's unfinished uploads; " +
		"finish some, or wait for them to expire")
)

// Request says what an upload must be, and what becomes of it.
type Request struct {
	Credential string
	Target     share.Target
	Attributes share.Attributes
	// Size may be wire.Unknown, and SHA256 empty.
	Size   int64
	SHA256 string
}

// sameFile reports whether what has arrived for one request is certain to be of use to the other.
func (r Request) sameFile(other Request) bool {
	return r.SHA256 != "" && r.SHA256 == other.SHA256 && r.Size == other.Size && r.Credential == other.Credential &&
		r.Target.Path == other.Target.Path && r.Target.Folder == other.Target.Folder
}

// record is what is stored of an upload, besides its mark.
type record struct {
	Request
	ExpiresAt time.Time
}

// Prepared describes an upload, in the form of a file_upload result.
type Prepared struct {
	Path      string    `json:"path"`
	ID        string    `json:"upload_id"`
	ExpiresAt time.Time `json:"expires_at"`
	Received  int64     `json:"received_bytes"`
}

type finished struct {
	id, credential string
	state          wire.UploadState
}

// Store has a node's uploads.
type Store struct {
	dir     string
	folders *share.Folders
	log     zerolog.Logger

	mu       sync.Mutex // taken after an upload's, and never held across I/O
	uploads  map[string]*upload
	counts   fair.Usage
	finished []finished // the oldest first
}

// Open loads the uploads that are recorded in dir. Run must follow.
func Open(dir string, folders *share.Folders, log zerolog.Logger) (*Store, error) {
	s := &Store{dir: dir, folders: folders, log: log, uploads: map[string]*upload{}}
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return nil, err
	}
	for _, entry := range entries {
		id, isRecord := strings.CutSuffix(entry.Name(), recordSuffix)
		if !isRecord {
			continue
		}
		var r record
		if data, err := os.ReadFile(s.path(id, recordSuffix)); err == nil && json.Unmarshal(data, &r) == nil {
			s.uploads[id] = &upload{
				store: s, id: id, first: r.Request, record: r, mark: readMark(s.path(id, markSuffix)),
			}
			s.counts.Add(r.Credential, 1)
		}
	}
	for _, entry := range entries {
		if id, _, _ := strings.Cut(entry.Name(), "."); s.uploads[id] == nil {
			_ = os.Remove(filepath.Join(dir, entry.Name())) // a crash left it, and the next start tries again
		}
	}
	return s, nil
}

func (s *Store) path(id, suffix string) string { return filepath.Join(s.dir, id+suffix) }

func (s *Store) all() []*upload {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.uploads))
}

// Run removes the uploads that were abandoned, until ctx ends. Then it closes all parts.
func (s *Store) Run(ctx context.Context) {
	for ctx.Err() == nil {
		s.sweep(time.Now())
		select {
		case <-time.After(time.Minute):
		case <-ctx.Done():
		}
	}
	for _, u := range s.all() {
		u.mu.Lock()
		u.close()
		u.mu.Unlock()
	}
}

func (s *Store) sweep(now time.Time) {
	for _, u := range s.all() {
		if !u.mu.TryLock() { // it is in use
			continue
		}
		if now.Sub(u.usedAt) > closeAfter {
			u.close()
			if now.After(u.ExpiresAt) {
				u.remove()
			}
		}
		u.mu.Unlock()
	}
}

// Prepare begins an upload, or renews the one that the same credential has begun for the same file.
func (s *Store) Prepare(request Request) (_ Prepared, err error) {
	if request.Target.Path, err = s.folders.CheckTarget(request.Target); err != nil {
		return Prepared{}, err
	}
	for {
		u, isNew, err := s.findOrAdd(request)
		if err != nil {
			return Prepared{}, err
		}
		// One that has just ended is no longer found.
		if prepared, err := u.prepare(request, isNew); !errors.Is(err, errGone) {
			return prepared, err
		}
	}
}

func (s *Store) findOrAdd(request Request) (_ *upload, isNew bool, _ error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, u := range s.uploads {
		if u.first.sameFile(request) {
			return u, false, nil
		}
	}
	if !s.counts.Take(maxUploads, request.Credential, 1) {
		return nil, false, errTooMany
	}
	var random [wire.UploadIDSize / 2]byte
	_, _ = rand.Read(random[:]) // never fails
	u := &upload{store: s, id: hex.EncodeToString(random[:]), first: request, usedAt: time.Now()}
	u.Request, u.mark = request, emptyMark()
	s.uploads[u.id] = u
	return u, true, nil
}

func (u *upload) prepare(request Request, isNew bool) (Prepared, error) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.removed {
		return Prepared{}, errGone
	}
	r := record{request, time.Now().Add(Lifetime).Truncate(time.Second).UTC()}
	if err := private.WriteJSON(u.store.path(u.id, recordSuffix), r); err != nil {
		if isNew {
			u.remove()
		}
		return Prepared{}, fmt.Errorf("cannot record the upload: %w", withoutPath(err))
	}
	if request.Target != u.Target {
		u.close() // the part knows its target
	}
	u.record = r
	if !isNew && u.part == nil {
		u.dropIfPartIsLost()
	}
	return Prepared{Path: r.Target.Path, ID: u.id, ExpiresAt: r.ExpiresAt, Received: u.mark.resumeAt()}, nil
}

// forget takes an upload out of the store. state is nil unless its file is in place.
func (s *Store) forget(u *upload, state *wire.UploadState) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.uploads, u.id)
	s.counts.Release(u.first.Credential, 1)
	if state != nil {
		s.finished = append(s.finished[max(len(s.finished)-maxFinished+1, 0):],
			finished{u.id, u.first.Credential, *state})
	}
}

func (s *Store) find(id string) *upload {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.uploads[id]
}

// with runs do with the lock of a credential's upload.
func (s *Store) with(credential, id string, do func(*upload) (wire.UploadState, error)) (wire.UploadState, error) {
	u := s.find(id)
	if u == nil || u.first.Credential != credential {
		return wire.UploadState{}, errGone
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.removed {
		return wire.UploadState{}, errGone
	}
	return do(u)
}

// Status answers wire.UploadStatusPath.
func (s *Store) Status(credential, id string) (wire.UploadState, error) {
	state, err := s.with(credential, id, func(u *upload) (wire.UploadState, error) {
		return wire.UploadState{Received: u.mark.resumeAt()}, nil
	})
	if err == nil {
		return state, nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, f := range s.finished {
		if f.id == id && f.credential == credential {
			return f.state, nil
		}
	}
	return state, err
}

// Open answers wire.UploadOpenPath.
func (s *Store) Open(ctx context.Context, credential string, request wire.FileRequest) (wire.UploadState, error) {
	return s.with(credential, request.ID, func(u *upload) (wire.UploadState, error) {
		return u.open(ctx, request.Offset, request.Size)
	})
}

// Commit answers wire.UploadCommitPath.
func (s *Store) Commit(ctx context.Context, credential string, request wire.FileRequest) (wire.UploadState, error) {
	return s.with(credential, request.ID, func(u *upload) (wire.UploadState, error) { return u.commit(ctx, request) })
}

// Discard removes a credential's upload, if it has one with this id.
func (s *Store) Discard(credential, id string) {
	_, _ = s.with(credential, id, func(u *upload) (wire.UploadState, error) {
		u.remove()
		return wire.UploadState{}, nil
	})
}

// Write stores a chunk.
func (s *Store) Write(write wire.FileWrite, data []byte) error {
	u := s.find(write.ID)
	if u == nil {
		return errGone
	}
	// Before the lock, which a later writer may hold for long, with other uploads' chunks waiting behind this one.
	if err := u.checkWriter(write.Writer); err != nil {
		return err
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.write(write, data)
}

func withoutPath(err error) error {
	if pathErr, ok := errors.AsType[*os.PathError](err); ok {
		return pathErr.Err
	}
	return err
}
