package vector_test

import (
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/nexusd/nexusd/plugins/vector"
	"github.com/nexusd/nexusd/sdk/vectors"
)

func TestAFailingEndpointIsTriedAgainAndNeverQuoted(t *testing.T) {
	for status, state := range map[int]vectors.State{
		http.StatusTooManyRequests: vectors.Building, http.StatusInternalServerError: vectors.Unavailable,
		http.StatusServiceUnavailable: vectors.Unavailable, http.StatusUnauthorized: vectors.Unavailable,
		http.StatusBadRequest: vectors.Unavailable, // for every text, so none of them is to blame
	} {
		t.Run(fmt.Sprint(status), func(t *testing.T) {
			w := newFixture(t)
			w.recall.put("note", "confidential")
			w.server.setFault(failing(status, "", always))
			w.turnOn(nil)
			w.eventually("a second attempt", func() bool { return w.server.asked("confidential") > 1 })
			told := w.await(state, fmt.Sprint("HTTP ", status)).Reason + w.log.String() + w.request(http.MethodPost,
				vector.TestPath, "", nil)
			equal(t, "the failure is logged", strings.Contains(w.log.String(), fmt.Sprint("HTTP ", status)), true)
			equal(t, "a secret in "+told, strings.Contains(told, apiKey) || strings.Contains(told, "confidential"),
				false)
			w.server.setFault(nil)
			equal(t, "items", w.awaitReady().Items, 1)
		})
	}
}

func TestRetryAfterHoldsBackTheBuildButNotSearches(t *testing.T) {
	w := newFixture(t)
	w.recall.put("old", "old")
	w.turnOn(nil)
	w.awaitReady()
	w.server.setFault(func(response http.ResponseWriter, r *http.Request, c call) bool {
		response.Header().Set("Retry-After", "3600")
		return failing(http.StatusTooManyRequests, "", mentioning("fresh"))(response, r, c)
	})
	w.recall.put("new", "fresh")
	w.await(vectors.Building, "HTTP 429")
	w.awaitPolls(w.workflow, 3) // longer than the first pause without the header
	equal(t, "the nearest", w.best("old").ID, "old")
	equal(t, "attempts", w.server.asked("fresh"), 1)
}

func (w *fixture) awaitPolls(s *source, more int) {
	polls := func() (count int) {
		s.locked(func() { count = s.polls })
		return count
	}
	goal := polls() + more
	w.eventually("more polls", func() bool { return polls() >= goal })
}

func TestAfterAHangingQuerySearchesMakeNoCallUntilAProbeSucceeds(t *testing.T) {
	w := newFixture(t)
	w.recall.put("note", "text")
	w.turnOn(values{"timeout_seconds": 2})
	w.awaitReady()
	w.server.setFault(hanging(always))
	for range 5 {
		answer := w.search("question")
		equal(t, "answer", fmt.Sprint(answer.State, len(answer.Hits)), "unavailable0")
	}
	equal(t, "calls for the query", w.server.asked("question"), 1)
	w.server.setFault(nil)
	w.awaitReady()
	equal(t, "the nearest", w.best("text").ID, "note")
}

func TestARefusedQuerySpoilsNoOther(t *testing.T) {
	w := newFixture(t)
	w.recall.put("note", "text")
	w.turnOn(nil)
	w.awaitReady()
	w.server.setFault(failing(http.StatusBadRequest, "", mentioning("odd")))
	equal(t, "state", w.search("odd").State, vectors.Unavailable)
	equal(t, "the nearest", w.best("text").ID, "note")
}

func TestABatchThatTakesTooLongIsHalved(t *testing.T) {
	w := newFixture(t)
	w.recall.write(notes(4)...)
	w.server.setFault(hanging(func(c call) bool { return len(c.Input) > 2 }))
	w.turnOn(values{"timeout_seconds": 1})
	equal(t, "items", w.awaitReady().Items, 4)
}

func TestOneRefusedTextBlocksNoOther(t *testing.T) {
	poison := mentioning("poison")
	for name, refusal := range map[string]fault{
		"400": failing(http.StatusBadRequest, "", poison),
		"413": failing(http.StatusRequestEntityTooLarge, "", poison),
		"422": failing(http.StatusUnprocessableEntity, "", poison),
		"llama.cpp's 500": failing(http.StatusInternalServerError,
			"input is too large to process. increase the physical batch size", poison),
		"a bare 500": failing(http.StatusInternalServerError, "", poison),
	} {
		t.Run(name, func(t *testing.T) {
			w := newFixture(t)
			w.recall.put("bad", chapter("harmless")+chapter("poison"))
			w.recall.write(notes(6)...)
			w.server.setFault(refusal)
			w.turnOn(values{"batch_size": 4})
			w.awaitReady()
			attempts := w.server.asked("poison")
			w.restart()
			w.awaitReady()
			equal(t, "attempts after a restart", w.server.asked("poison"), attempts)
			status := w.overview().Sources[0]
			equal(t, "counts", fmt.Sprint(status.Items, status.Total, status.Refused, status.RefusedIDs), "6 7 1 [bad]")
			equal(t, "the item's other section", w.best("harmless").ID, "bad")
			equal(t, "a later item", w.best("word5").ID, "note/5")

			w.recall.put("bad", chapter("harmless"))
			equal(t, "items once it is mended", w.awaitReady().Items, 7)
		})
	}
}

func TestAPassing500BlamesNoText(t *testing.T) {
	w := newFixture(t)
	w.recall.put("note", "text")
	var calls atomic.Int32
	w.server.setFault(failing(http.StatusInternalServerError, "", func(c call) bool {
		return !c.isProbe() && calls.Add(1) <= 2
	}))
	w.turnOn(nil)
	equal(t, "items", w.awaitReady().Items, 1)
}

func TestOverQuotaSaysSoPaysOnceAndGoesOnAfterADelete(t *testing.T) {
	w := newFixtureWithQuota(t, 30<<10)
	w.recall.put("big", book(20))
	w.turnOn(nil)
	w.awaitReady()
	w.recall.put("more", chapter("overflow")+book(10))
	w.await(vectors.Building, "--plugin-quota")
	w.awaitPolls(w.recall, 6)
	w.eventually("a stall", func() bool { return w.overview().Sources[0].Stalled })
	equal(t, "the nearest meanwhile", w.best("topic3").ID, "big")
	w.recall.write(vectors.Item{ID: "big", Deleted: true})
	equal(t, "items", w.awaitReady().Items, 1)
	equal(t, "calls for the text", w.server.asked("overflow"), 1)
}

func TestAStoppedSourceIsOnlyTriedAgain(t *testing.T) {
	w := newFixture(t)
	w.recall.put("note", "text")
	w.turnOn(nil)
	w.awaitReady()
	w.recall.locked(func() { w.recall.stopped = true })
	equal(t, "items", w.await(vectors.Building, "does not give its changes").Items, 1)
	w.awaitPolls(w.recall, 2)
	equal(t, "lines in the log", strings.Count(w.log.String(), "does not give its changes"), 1)
	w.recall.locked(func() { w.recall.stopped = false })
	w.awaitReady()
	equal(t, "calls for the text", w.server.asked("text"), 1)
}
