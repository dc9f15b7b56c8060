package pluginhost

import (
	"math/rand/v2"
	"strconv"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed/check"
)

func TestAFollowerGetsEachLineOnceOrIsToldOfTheGap(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var h history
	var cursor int64
	written, next := 0, 0
	for range 200 {
		for range random.IntN(1 << random.IntN(12)) {
			h.add(strconv.Itoa(written))
			written++
		}
		limit := 1 + random.IntN(MaxLogLines)
		page := h.latest(cursor, limit)
		check.Equal(t, "lines", len(page.Lines), min(limit, written-next))
		next += int(page.Skipped)
		for _, line := range page.Lines {
			check.Equal(t, "line", line.Text, strconv.Itoa(next))
			next++
		}
		cursor = page.Cursor
		check.Equal(t, "kept", len(h.lines), min(written, MaxLogLines))
	}
	check.Equal(t, "a cursor of an earlier broker", len(h.latest(cursor+1, 5).Lines), 5)
}
