package index

import (
	"bytes"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"
)

func randomText(random *rand.Rand, pieces int) string {
	parts := strings.Fields(
		"run running ran deploy deploys deplyo pg_restore getUser 代 理 代理 猫 the Ⱥ é e\u0301 a.b-c C++ it's ， 7")
	var text strings.Builder
	for range random.IntN(pieces) {
		text.WriteString(parts[random.IntN(len(parts))] + []string{" ", " ", "", "\n"}[random.IntN(4)])
	}
	return text.String()
}

func ranking(ix *Index[string], query string) string {
	return fmt.Sprintf("%.4v", ix.Search(ix.Parse(query), 50, func(string) float64 { return 1 }))
}

func TestAnIndexRanksByWhatItHoldsAndNotByHowItCameToHoldIt(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 40 {
		changed := New[string]()
		texts := map[string]string{}
		for range 60 {
			key := fmt.Sprint("key", random.IntN(20))
			if random.IntN(4) == 0 {
				delete(texts, key)
				changed.Remove(key)
			} else {
				var drafts []*Draft[string]
				for range 1 + random.IntN(4) { // which share new words, and may repeat a key
					texts[key] = randomText(random, 30)
					drafts = append(drafts, changed.Read(key, key, key, texts[key]))
					key = fmt.Sprint("key", random.IntN(20))
				}
				changed.Put(drafts...)
			}
		}
		fresh := New[string]()
		for _, key := range slices.Sorted(maps.Keys(texts)) {
			fresh.Put(fresh.Read(key, key, key, texts[key]))
		}
		var saved bytes.Buffer
		if err := changed.Save(&saved, "v"); err != nil {
			t.Fatal(err)
		}
		loaded, err := Load[string](bytes.NewReader(saved.Bytes()), "v")
		if err != nil {
			t.Fatal(err)
		}
		for range 10 {
			// Words that are known to all three: a spelling outlives its last text until the index is compacted.
			query := texts[fmt.Sprint("key", random.IntN(20))]
			if want := ranking(fresh, query); ranking(changed, query) != want || ranking(loaded, query) != want {
				t.Fatalf("%q:\n fresh %s\n changed %s\n loaded %s", query, want, ranking(changed, query),
					ranking(loaded, query))
			}
		}

		damaged := slices.Clone(saved.Bytes())
		damaged[20+random.IntN(len(damaged)-20)] ^= 0x55
		for what, file := range map[string][]byte{"changed": damaged, "cut": saved.Bytes()[:random.IntN(saved.Len())]} {
			if _, err := Load[string](bytes.NewReader(file), "v"); err == nil {
				t.Fatalf("a %s snapshot was loaded", what)
			}
		}
		if _, err := Load[string](&saved, "other"); err == nil {
			t.Fatal("another version's snapshot was loaded")
		}
	}
}

func TestEveryHitHasAMatchAndAWholeSnippet(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	for range 2000 {
		ix := New[string]()
		text := randomText(random, 200)
		ix.Put(ix.Read("key", text, "", text))
		query := ix.Parse(randomText(random, 4))
		matcher := query.Matcher()
		found := matcher.Find(text)
		hits := ix.Search(query, 1, func(string) float64 { return 1 })
		snippet := Snippet(text, matcher.Densest(found))
		if len(hits) != min(len(found), 1) || !utf8.ValidString(snippet) {
			t.Fatalf("%+v in %q: %d hits, %d matches, snippet %q", query.clauses, text, len(hits), len(found), snippet)
		}
	}
}
