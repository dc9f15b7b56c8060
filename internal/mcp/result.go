package mcp

import (
	"bytes"
	"errors"
	"fmt"
)

// ErrTooDeep reports JSON that is nested deeper than its limit.
var ErrTooDeep = errors.New("nested too deep")

// LongListError reports a result's list that is too long to be split.
type LongListError struct{ Name string }

func (e LongListError) Error() string {
	return fmt.Sprintf("its %s has over %d items", e.Name, MaxElements)
}

// ParseResult is ParseObject for a result that may nest maxDepth levels. A result can be large, so this checks all
// limits in one pass.
func ParseResult(data []byte, maxDepth int) (Object, error) {
	return parseObject(data, func(s *scanner, name string) (Raw, error) {
		// These lists are split later, to fit a client's revision and to add a link.
		isSplit := name == "content" || name == "messages"
		start := s.InputOffset()
		for depth := 0; depth != 1; {
			if _, err := s.ReadToken(); err != nil {
				return nil, err
			}
			if depth = s.StackDepth(); depth > maxDepth {
				return nil, ErrTooDeep
			}
			if isSplit && depth == 2 {
				if kind, length := s.StackIndex(depth); kind == '[' && length > MaxElements {
					return nil, LongListError{name}
				}
			}
		}
		end := s.InputOffset()
		return bytes.TrimLeft(data[start:end:end], ": \t\r\n"), nil
	})
}

// minUncopied is the size from which a value is worth a write of its own.
const minUncopied = 16 << 10

// Response encodes the answer to a request on one line, as parts to be written in turn. A large member of the result
// is a part as it is, so that it is not copied.
func Response(id Raw, result Object) [][]byte {
	inPlace := func(value Raw) bool {
		return len(value) >= minUncopied && bytes.IndexByte(value, '\n') < 0 && bytes.IndexByte(value, '\r') < 0
	}
	size := 64 + len(id)
	for _, m := range result {
		if size += len(m.Name) + 4; len(m.Value) < minUncopied {
			size += len(m.Value)
		}
	}
	var parts [][]byte
	out := append(append(append(make([]byte, 0, size), `{"jsonrpc":"2.0","id":`...), id...), `,"result":{`...)
	for i, m := range result {
		if i > 0 {
			out = append(out, ',')
		}
		if out = append(appendQuoted(out, m.Name), ':'); inPlace(m.Value) {
			parts = append(parts, OneLine(out), m.Value)
			out = out[len(out):]
		} else {
			out = append(out, m.Value...)
		}
	}
	return append(parts, OneLine(append(out, "}}"...)))
}
