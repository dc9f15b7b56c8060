// Package bounds limits the size and depth of input from a peer.
package bounds

import (
	"bytes"
	"errors"
	"io"
	"sync"

	"github.com/go-json-experiment/json/jsontext"
)

// ErrTooLarge reports a body that is over its limit.
var ErrTooLarge = errors.New("the body is too large")

// ReadBody reads an HTTP body of at most limit bytes. A negative length is unknown.
func ReadBody(body io.Reader, length, limit int64) ([]byte, error) {
	// Past this, memory follows the bytes that arrive, not the length that is claimed.
	const trusted = 1 << 20
	switch {
	case length > limit:
		return nil, ErrTooLarge
	case length >= 0 && length <= trusted:
		data := make([]byte, length)
		_, err := io.ReadFull(body, data)
		return data, err
	}
	data, err := io.ReadAll(io.LimitReader(body, limit+1))
	if int64(len(data)) > limit {
		return nil, ErrTooLarge
	}
	return data, err
}

// scanner reads JSON in place, as jsontext does with a bytes.Buffer.
type scanner struct {
	jsontext.Decoder
	source bytes.Buffer
}

var (
	scanners = sync.Pool{New: func() any { return new(scanner) }}
	lenient  = []jsontext.Options{jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true)}
)

// DeeperThan reports whether JSON nests more than limit levels.
func DeeperThan(data []byte, limit int) bool {
	if bytes.Count(data, []byte("{"))+bytes.Count(data, []byte("[")) <= limit {
		return false
	}
	s := scanners.Get().(*scanner)
	defer scanners.Put(s)
	s.source = *bytes.NewBuffer(data)
	defer func() { s.source = bytes.Buffer{} }()
	s.Reset(&s.source, lenient...)
	for s.StackDepth() <= limit {
		if _, err := s.ReadToken(); err != nil {
			return false
		}
	}
	return true
}
