package audit

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"github.com/nexusd/nexusd/broker/internal/store"
)

// browseBytes is how much one Browse reads, so that a rare match in a long log holds nobody up.
const browseBytes = 8 << 20

// Leaf is a stretch of the log, the newest record first.
type Leaf struct {
	Records []Record
	// Older is where Browse goes on, or empty at the log's beginning.
	Older string
	// Reached is the time of the oldest record that was looked at.
	Reached time.Time
}

// Browse goes back from a Leaf's Older, or else from the newest record. It may return few records although more match.
func (l *Log) Browse(from string, q Query) (leaf Leaf, err error) {
	var fromBatch int64
	var fromLine, read int
	start := ""
	if _, err := fmt.Sscanf(from, "%d.%d", &fromBatch, &fromLine); err == nil {
		start = batchKey(fromBatch+1, 0)
	}
	l.flush()
	err = l.store.View(func(tx store.Tx) error {
		return tx.Scan(prefix, start, store.Descending, func(key string) (bool, error) {
			batch, err := tx.Get(key)
			at, _ := parseKey(key)
			for i, line := range slices.Backward(slices.Collect(bytes.Lines(batch))) {
				if at == fromBatch && i > fromLine {
					continue
				}
				if len(leaf.Records) == q.Limit || read > browseBytes {
					leaf.Older = fmt.Sprintf("%d.%d", at, i)
					return false, nil
				}
				var record Record
				if err := json.Unmarshal(line, &record); err != nil {
					return false, err
				}
				if read, leaf.Reached = read+len(line), record.Time; q.matches(record) {
					leaf.Records = append(leaf.Records, record)
				}
			}
			return true, err
		})
	})
	return leaf, err
}
