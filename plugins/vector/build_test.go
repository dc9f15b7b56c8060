package vector_test

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
	"github.com/nexusd/nexusd/sdk/vectors"
)

func TestBatchesSpanItemsAndPagesAndHonourIndex(t *testing.T) {
	w := newFixture(t)
	w.recall.write(notes(25)...)
	w.turnOn(values{"batch_size": 10})
	status := w.awaitReady()
	equal(t, "status", status, vectors.Status{
		State: vectors.Ready, Model: "first", Dimension: 256, Items: 25, Total: 25, UpdatedAt: status.UpdatedAt,
	})
	var sizes []int
	for _, batch := range w.server.takeBatches() {
		sizes = append(sizes, len(batch))
	}
	equal(t, "batches", fmt.Sprint(sizes), "[10 10 5]")
	for i, note := range notes(25) {
		equal(t, "the nearest", w.best(note.Text),
			vectors.Hit{ID: note.ID, Cosine: 1, Closeness: 1, Sequence: uint64(i + 1)})
	}
}

func TestSearchKeepsToItsSourcePrefixesAndLimit(t *testing.T) {
	w := newFixture(t)
	for _, id := range []string{"a/1", "a/2", "a/old/3", "b/4"} {
		w.recall.put(id, "same")
	}
	w.workflow.put("deploy", "same")
	w.turnOn(nil)
	w.awaitReady()
	ids := func(query vectors.Query) (ids []string) {
		query.Text = "same"
		for _, hit := range w.query(query).Hits {
			ids = append(ids, hit.ID)
		}
		return ids
	}
	equal(t, "by prefix", fmt.Sprint(ids(vectors.Query{Source: "recall", Prefix: "a/", ExcludePrefix: "a/old/"})),
		"[a/1 a/2]")
	equal(t, "by limit", fmt.Sprint(ids(vectors.Query{Source: "recall", Limit: 1})), "[a/1]")
	w.eventually("the other source", func() bool {
		return slices.Equal(ids(vectors.Query{Source: "workflow"}), []string{"deploy"})
	})
	err := w.invoke(reader, vectors.SearchMethod, vectors.Query{Source: "notes", Text: "same"}, new(vectors.Answer))
	equal(t, "private notes as a source", sdk.Code(err), sdk.InvalidArgument)
}

func TestAnAppendEmbedsOnlyWhatIsNew(t *testing.T) {
	w := newFixture(t)
	w.recall.write(vectors.Item{ID: "book", Title: "Handbook", Text: book(20)})
	w.turnOn(values{"query_prefix": "query: ", "document_prefix": "passage: "})
	w.awaitReady()
	equal(t, "sections", len(w.server.takeTexts()), 20)

	w.recall.write(vectors.Item{ID: "book", Title: "Handbook", Text: book(20) + chapter("appendix")})
	w.awaitReady()
	equal(t, "embedded", fmt.Sprint(w.server.takeTexts()),
		"[passage: Handbook\n\n"+strings.TrimSpace(chapter("appendix"))+"]")
	equal(t, "hits", len(w.search("appendix").Hits), 1)
	equal(t, "offset", w.best("appendix").Offset, len(book(20)))
	equal(t, "queries with their prefix", w.server.asked("query: appendix"), 2)
}

func TestWhatIsDeletedLeavesSearchAndStorage(t *testing.T) {
	w := newFixture(t)
	w.recall.put("long", book(300))
	w.recall.put("shrinks", book(3))
	w.recall.put("empty", "")
	w.turnOn(nil)
	equal(t, "items", w.awaitReady().Items, 3)
	w.recall.write(vectors.Item{ID: "long", Deleted: true}, vectors.Item{ID: "never seen", Deleted: true},
		vectors.Item{ID: "shrinks", Text: book(1)})
	equal(t, "items", w.awaitReady().Items, 2)
	equal(t, "vectors", len(w.stored("recall/vector/")), 1)
	w.restart()
	w.awaitReady()
	equal(t, "hits", len(w.search("topic2").Hits), 1)
}

func TestAMebibyteOfLargeVectorsFitsStorage(t *testing.T) {
	w := newFixture(t)
	w.server.setDimension(1280) // above 4 MiB in all
	text := strings.Builder{}
	for i := 0; text.Len() < 1<<20-20; i++ {
		fmt.Fprintf(&text, "line%d\n", i)
	}
	w.recall.put("huge", text.String())
	w.turnOn(values{"batch_size": 128})
	equal(t, "items", w.awaitReady().Items, 1)
	equal(t, "all sections are stored", len(w.stored("recall/vector/")) > 870, true)
}

func TestReadyIsNeverSaidOfAChangeThatIsNotEmbedded(t *testing.T) {
	w := newFixture(t)
	w.recall.put("old", "old")
	w.turnOn(nil)
	w.awaitReady()
	w.server.setFault(hanging(mentioning("fresh")))
	w.recall.put("new", "fresh")
	equal(t, "state", w.status().State, vectors.Building)
	answer := w.search("old")
	equal(t, "a search meanwhile", fmt.Sprint(answer.State, len(answer.Hits)), "building1")
	w.eventually("progress", func() bool { s := w.status(); return s.Items == 1 && s.Total == 2 })
}

func TestABuildResumesInTheMiddleOfAnItem(t *testing.T) {
	w := newFixture(t)
	w.recall.write(notes(4)...)
	w.recall.put("book", book(20))
	w.server.setFault(hanging(mentioning("topic12")))
	w.turnOn(values{"batch_size": 4})
	w.eventually("the fifth batch", func() bool { return w.server.asked("topic12") == 1 })
	equal(t, "embedded before", len(w.server.takeTexts()), 16)
	w.server.setFault(nil)
	w.restart()
	equal(t, "items", w.awaitReady().Items, 5)
	equal(t, "embedded after", len(w.server.takeTexts()), 8)
	equal(t, "the nearest", w.best("topic3").Offset, len(book(3)))
}

func TestALostVectorIsMadeAgain(t *testing.T) {
	w := newFixture(t)
	w.recall.put("book", book(5))
	w.turnOn(nil)
	w.awaitReady()
	w.server.takeTexts()
	_, err := w.host.Call(sdktest.Owner, "damage", values{"key": w.stored("recall/vector/")[0]})
	w.must(err)
	w.restart()
	equal(t, "items", w.awaitReady().Items, 1)
	equal(t, "embedded again", len(w.server.takeTexts()), 1)
}

func TestAnotherSpaceStartsANewGeneration(t *testing.T) {
	for _, setting := range []string{"model", "endpoint", "query_prefix", "document_prefix"} {
		t.Run(setting, func(t *testing.T) {
			w := newFixture(t)
			w.recall.write(notes(3)...)
			w.turnOn(nil)
			w.awaitReady()
			w.server.setFault(hanging(func(c call) bool { return !c.isProbe() }))
			value := "second "
			if setting == "endpoint" {
				value = w.server.url + "/v1?tenant=second"
			}
			w.configure(values{setting: value})
			answer := w.search("word1")
			equal(t, "a search at once", fmt.Sprint(answer.State, len(answer.Hits)), "building0")
			w.eventually("the new build", func() bool { return w.server.asked("word2") == 2 })
			equal(t, "keys of the old generation", len(w.stored("recall/")), 0)
			w.server.setFault(nil)
			w.restart()
			w.awaitReady()
			equal(t, "the nearest", w.best("word1").ID, "note/1")
		})
	}
}

func TestAMistypedModelCostsNoVector(t *testing.T) {
	mistyped := func(c call) bool { return c.Model == "frist" }
	for name, refusal := range map[string]fault{
		"404":        failing(http.StatusNotFound, "", mistyped),
		"400":        failing(http.StatusBadRequest, "", mistyped),
		"no vectors": failing(http.StatusOK, "", mistyped),
	} {
		t.Run(name, func(t *testing.T) {
			w := newFixture(t)
			w.recall.write(notes(3)...)
			w.turnOn(nil)
			w.awaitReady()
			before := fmt.Sprint(w.stored("recall/"))
			w.server.takeTexts()
			w.server.setFault(refusal)
			w.configure(values{"model": "frist"})
			w.await(vectors.Unavailable, "earlier settings are kept")
			w.recall.write(vectors.Item{ID: "note/0", Deleted: true}) // which needs no endpoint
			w.restart()
			w.await(vectors.Unavailable, "earlier settings are kept")
			equal(t, "hits among the other model's vectors", len(w.search("word1").Hits), 0)
			equal(t, "keys", fmt.Sprint(w.stored("recall/")), before)

			w.configure(values{"model": "first"})
			equal(t, "items", w.awaitReady().Items, 2)
			equal(t, "embedded again", len(w.server.takeTexts()), 0)

			w.configure(values{"model": "frist"})
			w.await(vectors.Unavailable, "earlier settings are kept")
			w.server.setFault(nil)
			status := w.awaitReady()
			equal(t, "once it answers",
				fmt.Sprint(status.Reason, len(w.server.takeTexts()), len(w.stored("recall/vector/"))), "2 2")
		})
	}
}

func TestOtherSettingsKeepTheVectors(t *testing.T) {
	w := newFixture(t)
	w.recall.write(notes(3)...)
	w.turnOn(nil)
	w.awaitReady()
	w.server.takeTexts()
	w.configure(values{"enabled": false})
	equal(t, "state", w.search("word1").State, vectors.NotConfigured)
	w.configure(values{
		"enabled": true, "api_key": "another", "batch_size": 2, "endpoint": w.server.url + "/v1/embeddings/",
	})
	equal(t, "items", w.awaitReady().Items, 3)
	equal(t, "embedded again", len(w.server.takeTexts()), 0)
}

func TestANewDimensionStartsANewGeneration(t *testing.T) {
	for seenBy, notice := range map[string]func(*fixture){
		"a write":  func(w *fixture) { w.recall.put("note/0", "changed") },
		"a search": func(w *fixture) { w.search("word1") },
	} {
		t.Run(seenBy, func(t *testing.T) {
			w := newFixture(t)
			w.recall.write(notes(3)...)
			w.turnOn(nil)
			w.awaitReady()
			w.server.setDimension(100)
			notice(w)
			equal(t, "dimension", w.awaitReady().Dimension, 100)
			equal(t, "hits", len(w.search("word1").Hits), 3)
			equal(t, "vectors", len(w.stored("recall/vector/")), 3)
		})
	}
}

func TestARebuildEmbedsItsPrefixAgainAndOutlastsARestart(t *testing.T) {
	w := newFixture(t)
	w.recall.write(notes(20)...)
	w.recall.put("card/1", "card")
	w.turnOn(nil)
	w.awaitReady()
	w.server.takeTexts()

	_, err := w.rebuild(reader, "")
	equal(t, "a read-only caller", sdk.Code(err), sdk.Forbidden)

	w.server.setFault(hanging(always))
	status, err := w.rebuild(sdktest.Owner, "card/")
	w.must(err)
	equal(t, "state", status.State, vectors.Building)
	w.eventually("the call", func() bool { return w.server.asked("card") == 2 })
	equal(t, "items", w.status().Items, 20)
	w.server.setFault(nil)
	w.restart()
	w.awaitReady()
	equal(t, "embedded again", fmt.Sprint(w.server.takeTexts()), "[card]")

	_, err = w.rebuild(sdktest.Owner, "")
	w.must(err)
	equal(t, "items", w.awaitReady().Items, 21)
	equal(t, "embedded again", len(w.server.takeTexts()), 21)
	equal(t, "audit", fmt.Sprint(w.host.Audited()), "[vector.rebuild recall vector.rebuild recall]")
}
