package publish

import (
	"errors"
	"fmt"
	"math"
	"sync"

	"github.com/nexusd/nexusd/internal/fair"
)

const (
	maxFiles = 10_000
	// Publishing needs only the right to read, so it must not fill the disk.
	minFreeSpace = 256 << 20
	checkEvery   = 16 << 20
)

var (
	errTooMany = errors.New("this credential has its share of the node's published files; wait for some to expire")
	errNoShare = errors.New("the snapshot would take this credential past its share of the node's disk space, " +
		"which is at most half of what is available; wait for its published files to expire")
	errNoSpace = fmt.Errorf("the snapshot would leave the node's disk with less than %d MiB free", minFreeSpace>>20)
)

// quota shares the number of snapshots, and the disk's space, among credentials.
type quota struct {
	freeSpace func() (uint64, error)

	mu           sync.Mutex
	files, bytes fair.Usage
}

// reservation is what a snapshot has taken so far. Writing to it takes more.
type reservation struct {
	quota      *quota
	credential string
	bytes      int64
	// capacity is what all snapshots may take together. It is measured again after untilRemeasure bytes.
	capacity, untilRemeasure int64
}

func (q *quota) reserve(credential string) (*reservation, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if !q.files.Take(maxFiles, credential, 1) {
		return nil, errTooMany
	}
	return &reservation{quota: q, credential: credential}, nil
}

// restore counts a snapshot that is already on the disk.
func (q *quota) restore(credential string, size int64) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.files.Add(credential, 1)
	q.bytes.Add(credential, size)
}

func (q *quota) release(credential string, size int64) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.files.Release(credential, 1)
	q.bytes.Release(credential, size)
}

func (r *reservation) Write(p []byte) (int, error) {
	q := r.quota
	size := int64(len(p))
	q.mu.Lock()
	defer q.mu.Unlock()
	r.untilRemeasure -= size
	if r.untilRemeasure < 0 {
		r.capacity = q.capacity()
		r.untilRemeasure = checkEvery
	}
	if q.bytes.Total()+size > r.capacity {
		return 0, errNoSpace
	}
	if !q.bytes.Take(r.capacity/2, r.credential, size) {
		return 0, errNoShare
	}
	r.bytes += size
	return len(p), nil
}

// capacity sets no limit on a disk that cannot be measured. It needs q.mu.
func (q *quota) capacity() int64 {
	const unlimited = math.MaxInt64 / 2
	free, err := q.freeSpace()
	if err != nil {
		return unlimited
	}
	return int64(min(free, unlimited)) - minFreeSpace + q.bytes.Total()
}
