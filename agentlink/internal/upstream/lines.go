package upstream

import (
	"bufio"
	"errors"
	"regexp"

	"github.com/nexusd/nexusd/internal/wire"
)

// edge is how much of each end of an overlong line is kept, to find its id.
const keptEndSize = 256

// lineLimit is the longest message that can hold a result of the allowed size.
func (s *session) lineLimit() int {
	return int(max(s.opts.MaxResult(), wire.MaxManifest)) + wire.Slack
}

// readLine returns the next line in a slice of its own. Of one longer than
// limit() it returns only both ends, and cut.
func readLine(r *bufio.Reader, limit func() int) (line []byte, cut bool, err error) {
	for {
		part, err := r.ReadSlice('\n')
		line = append(line, part...)
		cut = cut || len(line) > limit()
		if cut && len(line) > 2*keptEndSize {
			line = append(line[:keptEndSize:keptEndSize], line[len(line)-keptEndSize:]...)
		}
		if !errors.Is(err, bufio.ErrBufferFull) {
			return line, cut, err
		}
	}
}

// A response has three members, so its id stands before or after the large one.
var (
	leadingID = regexp.MustCompile(
		`^\{\s*(?:"jsonrpc"\s*:\s*"2.0"\s*,\s*)?"id"\s*:\s*(\d+)\s*,\s*(?:"jsonrpc"\s*:\s*"2.0"\s*,\s*)?"(?:result|error)"`)
	leadingEnd = regexp.MustCompile(`^\{\s*(?:"jsonrpc"\s*:\s*"2.0"\s*,\s*)?"(?:result|error)"`)
	trailingID = regexp.MustCompile(`,\s*"id"\s*:\s*(\d+)\s*(?:,\s*"jsonrpc"\s*:\s*"2.0"\s*)?\}\s*$`)
)

// responseID finds the id of a response that cannot be parsed, or returns "".
func responseID(line []byte) string {
	head, tail := line[:min(len(line), keptEndSize)], line[max(len(line)-keptEndSize, 0):]
	if match := leadingID.FindSubmatch(head); match != nil {
		return string(match[1])
	}
	if match := trailingID.FindSubmatch(tail); match != nil && leadingEnd.Match(head) {
		return string(match[1])
	}
	return ""
}
