package upstream

import (
	"bufio"
	"bytes"
	"errors"
	"math"
	"slices"
	"strconv"

	"github.com/nexusd/nexusd/internal/lazyregexp"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// keptEndSize is how much of each end of an overlong line is kept, to find its id.
const keptEndSize = 256

// lineLimit is the longest message that can hold a result of the allowed size.
func (s *session) lineLimit() int {
	return int(max(s.opts.MaxResult(), wire.MaxManifest)) + wire.Slack
}

// readLine returns the next line in a slice of its own. Of one longer than limit() it returns only both ends, and cut.
func readLine(r *bufio.Reader, limit func() int) (line []byte, cut bool, err error) {
	for {
		part, err := r.ReadSlice('\n')
		if len(line)+len(part) > cap(line) { // append alone would copy a long line five times over
			line = slices.Grow(line, len(line)+len(part))
		}
		line = append(line, part...)
		cut = cut || len(line) > limit()
		if cut {
			line = keepEnds(line)
		}
		if !errors.Is(err, bufio.ErrBufferFull) {
			return line, cut, err
		}
	}
}

func keepEnds(text []byte) []byte {
	if len(text) <= 2*keptEndSize {
		return text
	}
	return append(text[:keptEndSize:keptEndSize], text[len(text)-keptEndSize:]...)
}

// requestID reads an id or progress token of ours, which servers give back as 2, 2.0 or "2". It is zero for any other.
func requestID(raw mcp.Raw) int64 {
	number, _ := strconv.ParseFloat(string(bytes.Trim(raw, `"`)), 64)
	if number >= 1 && number < 1<<53 && number == math.Trunc(number) {
		return int64(number)
	}
	return 0
}

const (
	optionalVersion = `(?:"jsonrpc"\s*:\s*"2.0"\s*,\s*)?`
	idMember        = `"id"\s*:\s*("?[\d.eE+]+"?)\s*`
)

// A response has three members, so its id stands before or after the large one.
var (
	leadingID = lazyregexp.New(
		`^\{\s*` + optionalVersion + idMember + `,\s*` + optionalVersion + `"(?:result|error)"`)
	leadingEnd = lazyregexp.New(`^\{\s*` + optionalVersion + `"(?:result|error)"`)
	trailingID = lazyregexp.New(`,\s*` + idMember + `(?:,\s*"jsonrpc"\s*:\s*"2.0"\s*)?\}\s*$`)
)

// responseID finds the id of a response that cannot be parsed, or returns zero.
func responseID(line []byte) int64 {
	head, tail := line[:min(len(line), keptEndSize)], line[max(len(line)-keptEndSize, 0):]
	if match := leadingID.FindSubmatch(head); match != nil {
		return requestID(match[1])
	}
	if match := trailingID.FindSubmatch(tail); match != nil && leadingEnd.Match(head) {
		return requestID(match[1])
	}
	return 0
}
