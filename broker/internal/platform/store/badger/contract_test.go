package badger_test

import (
	"testing"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/platform/store/badger"
	"github.com/nexusd/nexusd/broker/internal/platform/store/storetest"
)

func TestContract(t *testing.T) { storetest.Run(t, storetest.New) }

func TestClosingEndsEveryWatch(t *testing.T) {
	s, err := badger.Open(t.TempDir(), zerolog.Nop())
	if err != nil {
		t.Fatal(err)
	}
	before := s.Watch(t.Context(), "")
	if err := s.Close(); err != nil {
		t.Fatal(err)
	}
	for _, changes := range []<-chan []string{before, s.Watch(t.Context(), "")} {
		if keys, open := <-changes; open {
			t.Errorf("got %v", keys)
		}
	}
}
