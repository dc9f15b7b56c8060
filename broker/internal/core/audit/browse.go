package audit

import (
	"fmt"
	"slices"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
)

// browseBytes is how much one Browse reads, so that a rare match in a long log holds nobody up.
const browseBytes = 8 << 20

// BrowseResult is a stretch of the log, the newest record first.
type BrowseResult struct {
	Records []Record
	// Older is where Browse goes on, or empty at the log's beginning.
	Older string
	// Reached is the time of the oldest record that was looked at.
	Reached time.Time
}

// Browse goes back from a BrowseResult's Older, or else from the newest record. It may return few records although more
// match.
func (l *Log) Browse(from string, q Query) (result BrowseResult, err error) {
	var fromBatch int64
	var fromLine, read int
	start := ""
	if _, err := fmt.Sscanf(from, "%d.%d", &fromBatch, &fromLine); err == nil {
		start = before(fromBatch + 1)
	}
	err = l.eachBatch(start, store.Descending, func(at int64, lines []line) bool {
		for i, stored := range slices.Backward(lines) {
			if at == fromBatch && i > fromLine {
				continue
			}
			if len(result.Records) == q.Limit || read > browseBytes {
				result.Older = fmt.Sprintf("%d.%d", at, i)
				return false
			}
			read, result.Reached = read+stored.size, stored.Time
			if q.matches(stored.Record) {
				result.Records = append(result.Records, stored.Record)
			}
		}
		return true
	})
	return result, err
}
