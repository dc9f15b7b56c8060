package protocol

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/nexusd/nexusd/internal/fault"
)

func TestAnErrorKeepsItsCodeAcrossGRPC(t *testing.T) {
	for _, c := range []struct {
		sent error
		want string
	}{
		{fault.New("MY_OWN", "Try again."), "MY_OWN: Try again."},
		{fmt.Errorf("/private/path: %w", fault.New(fault.NotFound, "Gone.")), "NOT_FOUND: Gone."},
		{fault.New("not a code", "Odd."), "FAILED: Odd."},
		{fault.New(fault.Failed, "%s", strings.Repeat("密", 2000)), "FAILED: " + strings.Repeat("密", maxErrorMessage/3)},
		{errors.New("plain"), "FAILED: The plugin failed: plain"},
	} {
		if got := Decode(t.Context(), Encode(c.sent)); got.Error() != c.want {
			t.Errorf("got %.80q, want %.80q", got, c.want)
		}
	}
	if err := Decode(t.Context(), status.Error(codes.Unavailable, "")); !fault.Is(err, fault.OutcomeUnknown) {
		t.Errorf("a lost connection gave %v", err)
	}
}
