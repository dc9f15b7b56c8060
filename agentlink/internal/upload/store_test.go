package upload

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/agentlink/internal/share"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// closeParts does what the end of a process does.
func closeParts(s *Store) {
	ended, cancel := context.WithCancel(context.Background())
	cancel()
	s.Run(ended)
}

func TestChunksInAnyOrderAndAcrossRestartsMakeTheFile(t *testing.T) {
	state, dir := t.TempDir(), t.TempDir()
	folders := must(share.Open(share.Options{Write: []string{dir}, Private: func() []string { return nil }}))
	defer folders.Close()
	s := must(Open(state, folders, zerolog.Nop()))
	for seed := range uint64(20) {
		random := rand.New(rand.NewPCG(seed, 0))
		data := make([]byte, 1+random.IntN(20_000))
		must(rand.NewChaCha8([32]byte{byte(seed)}).Read(data))
		size := int64(len(data))
		id := must(s.Prepare(Request{
			Credential: "a", Target: share.Target{Path: "f", Overwrite: true}, Size: size,
			SHA256: fmt.Sprintf("%x", sha256.Sum256(data)),
		})).ID
		if _, err := s.Status("b", id); !fault.Is(err, fault.Expired) {
			t.Fatalf("another credential's status: %v", err)
		}
		var writer uint64
		for attempt := range 4 {
			offset := random.Int64N(must(s.Status("a", id)).Received + 1)
			stale := wire.FileWrite{ID: id, Writer: writer, Offset: offset}
			writer = must(s.Open(t.Context(), "a", wire.FileRequest{ID: id, Offset: offset, Size: size})).Writer
			if s.Write(stale, []byte("late")) == nil {
				t.Fatalf("seed %d: an earlier writer's chunk was taken", seed)
			}
			var chunks [][2]int64
			for offset < size {
				end := min(offset+1+random.Int64N(2000), size)
				for range 1 + random.IntN(2) {
					chunks = append(chunks, [2]int64{offset, end})
				}
				offset = end
			}
			random.Shuffle(len(chunks), func(i, j int) { chunks[i], chunks[j] = chunks[j], chunks[i] })
			if attempt < 3 {
				chunks = chunks[:random.IntN(len(chunks)+1)]
			}
			for _, c := range chunks {
				must(0, s.Write(wire.FileWrite{ID: id, Writer: writer, Offset: c[0]}, data[c[0]:c[1]]))
			}
			if attempt < 3 && random.IntN(2) == 0 {
				closeParts(s)
				s = must(Open(state, folders, zerolog.Nop()))
			}
		}
		must(s.Commit(t.Context(), "a", wire.FileRequest{ID: id, Writer: writer, Size: size}))
		if !bytes.Equal(must(os.ReadFile(filepath.Join(dir, "f"))), data) {
			t.Fatalf("seed %d: the file is wrong", seed)
		}
	}
	if left := len(must(os.ReadDir(dir))) + len(must(os.ReadDir(state))); left != 1 {
		t.Errorf("%d files are left, besides the one", left-1)
	}
}
