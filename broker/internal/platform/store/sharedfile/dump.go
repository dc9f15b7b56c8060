package sharedfile

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"io/fs"
	"strings"
	"time"
)

// Pack gives put the records of a file, for a store that is being filled. put must not keep a value.
func Pack(name string, mode fs.FileMode, content io.Reader, put func(key string, value []byte) error) error {
	info := Info{Name: name, Mode: mode, Modified: time.Now().UTC(), Version: rand.Text()}
	for buffer, last := make([]byte, partSize), false; !last; {
		size, err := fill(buffer, content)
		if last = err == io.EOF; err == nil || last { //nolint:errorlint // a wrapped EOF is a failure
			err = put(partKey(info.Version, info.Size), buffer[:size])
		}
		if err != nil {
			return err
		}
		info.Size += int64(size)
	}
	record, _ := json.Marshal(info) // it has only plain fields
	return put(Prefix+name, record)
}

// Unpacker turns the records under Root of a Dump into files, one after the other. It relies on the order of their
// keys: first all names, and then each file's parts.
type Unpacker struct {
	// Create begins a file.
	Create func(Info) (io.Writer, error)

	waiting map[string]Info // by version
	current string
	file    io.Writer
}

// Add takes the next record.
func (u *Unpacker) Add(key string, value []byte) (err error) {
	if name, isName := strings.CutPrefix(key, Prefix); isName {
		info := Info{Name: name}
		if err := json.Unmarshal(value, &info); err != nil {
			return fmt.Errorf("the record %s is damaged: %w", key, err)
		}
		switch {
		case info.Size == 0:
			_, err = u.Create(info)
		case u.waiting == nil:
			u.waiting = map[string]Info{info.Version: info}
		default:
			u.waiting[info.Version] = info
		}
		return err
	}
	part, isPart := strings.CutPrefix(key, partsPrefix)
	version, _, _ := strings.Cut(part, "/")
	if info, begins := u.waiting[version]; isPart && begins {
		delete(u.waiting, version)
		u.current = version
		u.file, err = u.Create(info)
	}
	if err == nil && isPart && version == u.current { // or else it is of a Write that has not ended
		_, err = u.file.Write(value)
	}
	return err
}

// Close fails if a file has been left out.
func (u *Unpacker) Close() error {
	for _, info := range u.waiting {
		return fmt.Errorf("the database lacks the content of %s", info.Name)
	}
	return nil
}
