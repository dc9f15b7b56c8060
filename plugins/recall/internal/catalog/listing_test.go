package catalog

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/nexusd/nexusd/plugins/recall/internal/index"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
)

func TestAListingThatFollowsChangesIsLikeANewOne(t *testing.T) {
	random := rand.New(rand.NewPCG(24, 2))
	c := &Catalog{index: index.New[*Entry]()}
	for range 300 {
		for range random.IntN(6) {
			path := fmt.Sprint("recall/", random.IntN(30), []string{".md", ".png", "/a.md"}[random.IntN(3)])
			if random.IntN(3) == 0 {
				c.change(func() { c.index.Remove(path) }, path)
			} else {
				c.put([]library.Document{{Path: path}})
			}
		}
		got, want := c.currentListing(), newListing(slices.Collect(c.index.Values()))
		if !slices.Equal(got.files, want.files) || !slices.Equal(got.documents, want.documents) {
			t.Fatalf("got %q, want %q", got.existing(), want.existing())
		}
	}
}

func TestAPanicOverADocumentReachesTheCaller(t *testing.T) {
	defer func() {
		if recover() == nil {
			t.Error("the panic was lost")
		}
	}()
	withoutIndex := &Catalog{}
	withoutIndex.put([]library.Document{{Path: "recall/a.md"}, {Path: "recall/b.md"}})
}
