package edge

import (
	"context"
	"errors"
	"io/fs"
	"slices"
	"strings"
	"sync"

	"github.com/caddyserver/certmagic"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/sharedfile"
	"github.com/nexusd/nexusd/internal/group"
)

// Home is where a broker keeps its certificates: in files under DataDir, or in Store if it has a Cluster.
type Home struct {
	DataDir string
	Store   store.Store
	Cluster *cluster.Cluster
}

const (
	acmePrefix = acmeFolder + "/"
	// maxReads keeps strangers from taking the database's connections, since anyone may ask for a challenge.
	maxReads = 2
)

// sharedStorage is certmagic's storage in a cluster. Its locks are leases, which end with their holder.
type sharedStorage struct {
	Home
	reads   chan struct{}
	ctx     context.Context // ends at close
	stop    context.CancelFunc
	holders group.Group

	mu     sync.Mutex
	unlock map[string]context.CancelFunc
}

func newSharedStorage(home Home) *sharedStorage {
	s := &sharedStorage{Home: home, reads: make(chan struct{}, maxReads), unlock: map[string]context.CancelFunc{}}
	s.ctx, s.stop = context.WithCancel(context.Background())
	return s
}

// close frees the locks of work that certmagic has yet to give up.
func (s *sharedStorage) close() {
	s.holders.Close()
	s.stop()
	s.holders.Wait()
}

// String is for certmagic's log.
func (*sharedStorage) String() string { return "the database" }

// Lock implements certmagic.Locker.
func (s *sharedStorage) Lock(ctx context.Context, name string) error {
	held, unlock := context.WithCancel(s.ctx)
	taken := make(chan error, 1)
	started := s.holders.Go(func() {
		err := s.Cluster.Hold(held, "acme/"+name, func(context.Context) error {
			taken <- nil
			<-held.Done()
			return nil
		})
		if err != nil {
			taken <- err
		}
	})
	if !started {
		taken <- context.Canceled
	}
	var err error
	select {
	case err = <-taken:
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err != nil {
		unlock()
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unlock[name] = unlock
	return nil
}

// Unlock implements certmagic.Locker.
func (s *sharedStorage) Unlock(_ context.Context, name string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if unlock := s.unlock[name]; unlock != nil {
		delete(s.unlock, name)
		unlock()
	}
	return nil
}

func (s *sharedStorage) view(ctx context.Context, read func(store.Tx) error) error {
	select {
	case s.reads <- struct{}{}:
		defer func() { <-s.reads }()
	case <-ctx.Done():
		return ctx.Err()
	}
	return s.Home.Store.View(ctx, read)
}

// Store implements certmagic.Storage.
func (s *sharedStorage) Store(ctx context.Context, key string, value []byte) error {
	return s.Home.Store.Update(ctx, func(tx store.Tx) error { return sharedfile.Set(tx, acmePrefix+key, 0o600, value) })
}

// Load implements certmagic.Storage.
func (s *sharedStorage) Load(ctx context.Context, key string) (value []byte, err error) {
	err = s.view(ctx, func(tx store.Tx) error {
		value, err = sharedfile.Get(tx, acmePrefix+key)
		return err
	})
	return value, err
}

// Delete implements certmagic.Storage.
func (s *sharedStorage) Delete(ctx context.Context, key string) error {
	return s.Home.Store.Update(ctx, func(tx store.Tx) error {
		files, err := sharedfile.List(tx, acmePrefix+key+"/")
		for _, file := range files {
			err = errors.Join(err, sharedfile.Delete(tx, file.Name))
		}
		return errors.Join(err, sharedfile.Delete(tx, acmePrefix+key))
	})
}

// Exists implements certmagic.Storage. In doubt it says yes, so that a failed read never orders a second certificate.
func (s *sharedStorage) Exists(ctx context.Context, key string) bool {
	_, err := s.Stat(ctx, key)
	return !errors.Is(err, fs.ErrNotExist)
}

// Stat implements certmagic.Storage. A folder has the time of its newest file.
func (s *sharedStorage) Stat(ctx context.Context, key string) (certmagic.KeyInfo, error) {
	info := certmagic.KeyInfo{Key: key}
	err := s.view(ctx, func(tx store.Tx) error {
		file, err := sharedfile.Stat(tx, acmePrefix+key)
		if !errors.Is(err, fs.ErrNotExist) {
			info.Size, info.Modified, info.IsTerminal = file.Size, file.Modified, true
			return err
		}
		files, err := filesIn(tx, key)
		for _, file := range files {
			if file.Modified.After(info.Modified) {
				info.Modified = file.Modified
			}
		}
		return err
	})
	return info, err
}

// List implements certmagic.Storage.
func (s *sharedStorage) List(ctx context.Context, folder string, recursive bool) (listed []string, err error) {
	var files []sharedfile.Info
	err = s.view(ctx, func(tx store.Tx) error {
		files, err = filesIn(tx, folder)
		return err
	})
	for _, file := range files {
		path := folder
		for step := range strings.SplitSeq(strings.TrimPrefix(file.Name, acmePrefix+folder+"/"), "/") {
			path += "/" + step
			listed = append(listed, path)
			if !recursive {
				break
			}
		}
	}
	slices.Sort(listed)
	return slices.Compact(listed), err
}

// filesIn takes a folder without files for one that does not exist.
func filesIn(tx store.Tx, folder string) ([]sharedfile.Info, error) {
	files, err := sharedfile.List(tx, acmePrefix+folder+"/")
	if err == nil && len(files) == 0 {
		err = fs.ErrNotExist
	}
	return files, err
}
