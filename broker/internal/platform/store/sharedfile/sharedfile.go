// Package sharedfile keeps in a cluster's store the files that a single broker has in its data directory. A file's name
// is its path there, such as tls/ca.pem, so a backup moves it from one to the other.
package sharedfile

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
)

const (
	// Root begins every key of this package.
	Root = "file/"
	// Prefix and a file's name make the key that changes whenever the file does, which is the one to follow.
	Prefix        = Root + "name/"
	partsPrefix   = Root + "part/"
	uploadsPrefix = Root + "upload/"

	// partSize keeps each commit short, since all commits of a cluster are in one line.
	partSize = 512 << 10
	// abandoned is the silence after which Sweep takes an upload for dead.
	abandoned = time.Hour
)

// Info describes a file.
type Info struct {
	Name     string      `json:"-"`
	Size     int64       `json:"size"`
	Mode     fs.FileMode `json:"mode"`
	Modified time.Time   `json:"modified"`
	// Version is new with each write.
	Version string `json:"version"`
}

func partsOf(version string) string { return partsPrefix + version + "/" }

func partKey(version string, offset int64) string {
	return fmt.Sprintf("%s%06d", partsOf(version), offset/partSize)
}

// Stat gives fs.ErrNotExist for a missing file.
func Stat(tx store.Tx, name string) (Info, error) {
	info, err := store.GetJSON[Info](tx, Prefix+name)
	if errors.Is(err, store.ErrNotFound) {
		err = &fs.PathError{Op: "open", Path: name, Err: fs.ErrNotExist}
	}
	info.Name = name
	return info, err
}

// List returns the files whose names start with prefix, in order.
func List(tx store.Tx, prefix string) (all []Info, err error) {
	err = store.EachJSON(tx, Prefix+prefix, func(key string, info Info) error {
		info.Name = strings.TrimPrefix(key, Prefix)
		all = append(all, info)
		return nil
	})
	return all, err
}

// Open returns a file's content, which is read part by part while tx lasts.
func Open(tx store.Tx, info Info) io.Reader { return &reader{tx: tx, info: info} }

type reader struct {
	tx      store.Tx
	info    Info
	fetched int64
	part    []byte
}

func (r *reader) Read(buffer []byte) (n int, err error) {
	if len(r.part) == 0 {
		if r.fetched >= r.info.Size {
			return 0, io.EOF
		}
		if r.part, err = r.tx.Get(partKey(r.info.Version, r.fetched)); err != nil {
			return 0, fmt.Errorf("cannot read %s from the database: %w", r.info.Name, err)
		}
		r.fetched += partSize
	}
	n = copy(buffer, r.part)
	r.part = r.part[n:]
	return n, nil
}

// Copy streams a file of any size to w.
func Copy(ctx context.Context, s store.Store, name string, w io.Writer) error {
	return s.View(ctx, func(tx store.Tx) error {
		info, err := Stat(tx, name)
		if err == nil {
			_, err = io.Copy(w, Open(tx, info))
		}
		return err
	})
}

// Get returns a small file.
func Get(tx store.Tx, name string) ([]byte, error) {
	info, err := Stat(tx, name)
	if err != nil {
		return nil, err
	}
	return io.ReadAll(Open(tx, info))
}

// Set writes a small file as a part of tx.
func Set(tx store.Tx, name string, mode fs.FileMode, data []byte) error {
	info := Info{Name: name, Size: int64(len(data)), Mode: mode, Version: rand.Text()}
	for offset := int64(0); offset < info.Size; offset += partSize {
		if err := tx.Set(partKey(info.Version, offset), data[offset:min(offset+partSize, info.Size)]); err != nil {
			return err
		}
	}
	return publish(tx, info)
}

func publish(tx store.Tx, info Info) error {
	if !fs.ValidPath(info.Name) {
		return fmt.Errorf("%.200q is not a path inside a data directory", info.Name)
	}
	if err := Delete(tx, info.Name); err != nil {
		return err
	}
	info.Modified = time.Now().UTC()
	return store.SetJSON(tx, Prefix+info.Name, info)
}

// Write streams a file of any size into the store, in many transactions. It appears whole or not at all.
func Write(ctx context.Context, s store.Store, name string, mode fs.FileMode, content io.Reader) error {
	info := Info{Name: name, Mode: mode, Version: rand.Text()}
	upload := uploadsPrefix + info.Version
	for buffer, last := make([]byte, partSize), false; !last; {
		size, err := fill(buffer, content)
		if last = err == io.EOF; err == nil || last { //nolint:errorlint // a wrapped EOF is a failure
			offset := info.Size
			info.Size += int64(size)
			err = s.Update(ctx, func(tx store.Tx) error {
				if _, err := tx.Get(upload); offset > 0 && err != nil {
					return fmt.Errorf("cannot go on with writing %s to the database: %w", name, err)
				}
				if err := tx.Set(partKey(info.Version, offset), buffer[:size]); err != nil {
					return err
				} else if last {
					return errors.Join(tx.Delete(upload), publish(tx, info))
				}
				return store.SetJSON(tx, upload, time.Now())
			})
		}
		if err != nil {
			if ctx.Err() == nil { // what this leaves, Sweep takes
				_ = s.Update(ctx, func(tx store.Tx) error { return abandon(tx, upload) })
			}
			return err
		}
	}
	return nil
}

// fill is io.ReadFull, but does not take a source that was cut short for one that has ended.
func fill(buffer []byte, r io.Reader) (size int, err error) {
	for size < len(buffer) && err == nil {
		var n int
		n, err = r.Read(buffer[size:])
		size += n
	}
	return size, err
}

// abandon leaves alone an upload that is gone, since its last commit may have been written without an answer.
func abandon(tx store.Tx, upload string) error {
	if _, err := tx.Get(upload); err != nil {
		return err
	}
	return errors.Join(tx.Delete(upload), deleteParts(tx, strings.TrimPrefix(upload, uploadsPrefix)))
}

// Delete removes a file, if there is one.
func Delete(tx store.Tx, name string) error {
	info, err := Stat(tx, name)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	return errors.Join(tx.Delete(Prefix+name), deleteParts(tx, info.Version))
}

func deleteParts(tx store.Tx, version string) error {
	return tx.ScanKeys(partsOf(version), "", store.Ascending, func(key string) (bool, error) {
		return true, tx.Delete(key)
	})
}

// Sweep deletes the parts of files whose Write never ended.
func Sweep(ctx context.Context, s store.Store, now time.Time) error {
	return s.Update(ctx, func(tx store.Tx) error {
		return store.EachJSON(tx, uploadsPrefix, func(upload string, touched time.Time) error {
			if now.Sub(touched) < abandoned {
				return nil
			}
			return abandon(tx, upload)
		})
	})
}
