package call_test

import (
	"testing"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
)

func BenchmarkQuickCall(b *testing.B) {
	s := newSetup(b)
	caller := s.Token(authz.ScopeSpec{})
	b.ReportAllocs()
	for b.Loop() {
		if _, err := s.Call(b.Context(), caller, s.requests["node"]); err != nil {
			b.Fatal(err)
		}
	}
}
