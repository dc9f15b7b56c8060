package transfer

import (
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nexusd/nexusd/internal/wire"
)

func TestCredentialsGetEqualPartsOfANodesWindow(t *testing.T) {
	p := newPacer(new(atomic.Uint64), 0)
	many := newFlow(p, "a")
	many.chunkStarted(1)
	for range 15 {
		newFlow(p, "a").chunkStarted(1)
	}
	ofMany, _ := many.allowance()
	single, _ := newFlow(p, "b").allowance()
	if ofMany != p.window/16 || single != p.window/2 {
		t.Fatalf("of a window of %d, one of 16 downloads gets %d and another credential's only one %d", p.window,
			ofMany, single)
	}
}

func TestTheBudgetIsNeverExceededAndLeavesMemoryForNewcomers(t *testing.T) {
	b, random := budget{total: 4 << 20}, rand.New(rand.NewPCG(1, 1))
	var held []int64
	for range 20_000 {
		if len(held) < 16 && random.IntN(100) == 0 || len(held) == 0 {
			if !b.admit("a") {
				t.Fatalf("no memory for download %d", len(held)+1)
			}
			held = append(held, 0)
		}
		i, sum := random.IntN(len(held)), int64(0)
		to := max(held[i]+[]int64{wire.MinChunk, wire.MaxChunk, -wire.MaxChunk}[random.IntN(3)], 0)
		if b.resize("a", held[i], to) {
			held[i] = to
		} else if to <= max(held[i], minReserved) {
			t.Fatalf("refused %d bytes to a download that holds %d", to, held[i])
		}
		for _, bytes := range held {
			sum += bytes
		}
		if sum > b.total {
			t.Fatalf("%d bytes are held", sum)
		}
	}
	for _, bytes := range held {
		b.resize("a", bytes, 0)
		b.release("a")
	}
	if b.usage.Total() != 0 {
		t.Fatalf("%d bytes were never given back", b.usage.Total())
	}
}

func TestOnlyASlowClientShortensTheReadAhead(t *testing.T) {
	const size, took = 1 << 20, time.Second
	after := func(waited time.Duration) int64 {
		f := newFlow(newPacer(new(atomic.Uint64), 0), "a")
		f.baseRTT, f.since, f.waited = 100*time.Millisecond, time.Now().Add(-took), waited
		f.consumed(size)
		return f.readAhead
	}
	if slowClient, slowNode := after(0), after(took); slowClient > size/2 || slowNode < 3*slowClient {
		t.Errorf("a slow client gets %d bytes, and one that waits for the node %d", slowClient, slowNode)
	}
}
