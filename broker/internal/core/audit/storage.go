package audit

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
)

const (
	prefix = "audit/"
	// management is the holder of management records. No credential has this id.
	management = "management"
	// maxHolders keeps a batch's small values within one transaction.
	maxHolders = 512
	// maxTypical is the most bytes that a batch's first record makes it expect of each.
	maxTypical = 512
)

// entry is a record that is not written yet.
type entry struct {
	Record
	management bool
}

// holder names whose share of the log the record takes.
func (e *entry) holder() string {
	switch {
	case e.Share != "" && e.management:
		return e.Share + "." + management
	case e.Share != "":
		return e.Share
	case e.management:
		return management
	case e.WhoID != "":
		return e.WhoID
	}
	return e.Who + "." + e.Outcome // so that wrong passwords cannot push out a wrong code
}

// chunk is one holder's records in a batch, stored as a line of JSON each. Its key holds all of this, so
// retention reads no value. The batches of format 1 have no holder.
type chunk struct {
	at, size int64
	holder   string
}

func (c chunk) key() string {
	return strings.TrimSuffix(fmt.Sprintf("%s/%d/%s", batchKey(c.at), c.size, c.holder), "/")
}

// batchKey returns a key that sorts after the keys of earlier batches, and before those of the batch at this time.
func batchKey(at int64) string { return fmt.Sprintf("%s%020d", prefix, at) }

func parseKey(key string) (c chunk) {
	at, rest, _ := strings.Cut(strings.TrimPrefix(key, prefix), "/")
	size, holder, _ := strings.Cut(rest, "/")
	c.at, _ = strconv.ParseInt(at, 10, 64)
	c.size, _ = strconv.ParseInt(size, 10, 64)
	c.holder = holder
	return c
}

// batchLength returns how many of the first entries fit in one batch.
func batchLength(entries []entry) int {
	holders := map[string]bool{}
	for i := range entries {
		holders[entries[i].holder()] = true
		if len(holders) > maxHolders || i == 2*maxQueued {
			return i
		}
	}
	return len(entries)
}

// encodeBatch splits entries by holder, in chunks that have no time yet.
// If there are several, each line gets its position in the batch.
func encodeBatch(entries []entry) map[chunk][]byte {
	first := entries[0].holder()
	several := slices.ContainsFunc(entries, func(e entry) bool { return e.holder() != first })
	typical := len(entries[0].appendLine(nil, len(entries))) * 9 / 8 // a buffer that is too short is copied whole
	byHolder := map[string][]byte{first: make([]byte, 0, len(entries)*min(typical, maxTypical))}
	position := 0
	for i := range entries {
		holder := entries[i].holder()
		byHolder[holder] = entries[i].appendLine(byHolder[holder], position)
		if several {
			position++
		}
	}
	chunks := map[chunk][]byte{}
	for holder, lines := range byHolder {
		chunks[chunk{size: int64(len(lines)), holder: holder}] = lines
	}
	return chunks
}

// settle has every broker write what it has queued, and returns the time up to which no batch can be added.
func (l *Log) settle() (int64, error) {
	if l.flush(); l.cluster == nil {
		return math.MaxInt64, nil
	}
	askToFlush.Gather(context.Background(), l.cluster, struct{}{}) // the records of a silent broker come later
	return l.raiseFloor(context.Background())
}

// eachBatch visits the batches past the key start, each with its lines in the order in which they were added.
func (l *Log) eachBatch(start string, order store.Order, visit func(at int64, lines []line) (more bool)) error {
	complete, err := l.settle()
	if err != nil {
		return err
	}
	var at int64
	var lines []line
	chunks := 0
	visitLines := func() bool {
		if chunks > 1 {
			slices.SortStableFunc(lines, func(a, b line) int { return cmp.Compare(a.Position, b.Position) })
		}
		more := len(lines) == 0 || visit(at, lines)
		lines, chunks = lines[:0], 0
		return more
	}
	err = l.store.View(context.Background(), func(tx store.Tx) error {
		return tx.Scan(prefix, start, order, func(key string, value []byte) (bool, error) {
			next := parseKey(key).at
			if next > complete {
				return order == store.Descending, nil
			}
			if next != at && !visitLines() {
				return false, nil
			}
			at, chunks = next, chunks+1
			for text := range bytes.Lines(value) {
				lines = append(lines, line{})
				if err := lines[len(lines)-1].decode(text); err != nil {
					return false, err
				}
			}
			return true, nil
		})
	})
	if err == nil {
		visitLines()
	}
	return err
}
