package user

import "testing"

func TestANewHashHasItsFullCostByDefault(t *testing.T) {
	t.Parallel()
	hash, err := newHasher(0, 0).hash(t.Context(), stranger, testPassword)
	if err != nil || hash.KiB != 64<<10 || hash.Time != 3 {
		t.Fatalf("got %d KiB and %d passes, %v", hash.KiB, hash.Time, err)
	}
}
