package cmdline

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestSplitUndoesJoin(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	letters := []rune("a é\"'\\\t$")
	for range 2000 {
		words := make([]string, 1+random.IntN(3))
		for i := range words {
			for range random.IntN(5) {
				words[i] += string(letters[random.IntN(len(letters))])
			}
		}
		if got, ok := Split(Join(words)); !ok || !slices.Equal(got, words) {
			t.Fatalf("%q became %s, and then %q", words, Join(words), got)
		}
	}
}
