package vector_test

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
)

const embeddingsPage = "/vector/embeddings"

// awaitPage waits until the page has all of these.
func (w *fixture) awaitPage(parts ...string) {
	w.t.Helper()
	w.eventually(fmt.Sprint("a page with ", parts), func() bool {
		shown := w.host.Visit(embeddingsPage).Body
		return !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(shown, part) })
	})
}

func TestThePageFollowsABuildAndStartsARebuild(t *testing.T) {
	w := newFixture(t)
	w.awaitPage("Save an endpoint", "<nexus-settings></nexus-settings>")
	w.recall.write(notes(4)...)
	w.server.setFault(hanging(mentioning("word3")))
	w.turnOn(values{"batch_size": 1})
	w.awaitPage("Building", `<progress max="4" value="3"`, `data-live="1"`, "nothing to embed")
	w.server.setFault(nil)
	w.restart()
	w.awaitPage("4 of 4 embedded, in 256 dimensions", `data-live="5"`)
	w.server.takeTexts()

	w.host.Visit(embeddingsPage + "?do=rebuild")
	long := strings.Repeat("x", 401)
	refused := w.host.Visit(embeddingsPage, "do", "rebuild", "source", "recall", "prefix", long)
	equal(t, "a refusal keeps "+refused.Body, fmt.Sprint(refused.Status, strings.Contains(refused.Body, long)),
		"400 true")
	equal(t, "the notice",
		w.host.Visit(embeddingsPage, "do", "rebuild", "source", "recall", "prefix", "note/2").Notice != "", true)
	w.awaitReady()
	equal(t, "embedded again, and audited", fmt.Sprint(w.server.takeTexts(), w.host.Audited()),
		"[word2] [vector.rebuild recall]")

	w.configure(values{"enabled": false})
	w.awaitPage("turned off")
}

func TestThePageTestsTheEndpointAndTellsOfFailures(t *testing.T) {
	w := newFixture(t)
	w.recall.put("<b>bad", "poison")
	w.workflow.locked(func() { w.workflow.stopped = true })
	w.server.setFault(failing(http.StatusBadRequest, "", mentioning("poison")))
	w.turnOn(nil)
	w.awaitPage("refused parts of 1 text", "&lt;b&gt;bad", "Held up")
	notice := w.host.Visit(embeddingsPage, "do", "test").Notice
	equal(t, notice, strings.Contains(notice, "first gave 256 dimensions"), true)

	w.server.setFault(failing(http.StatusUnauthorized, "", always))
	shown := w.host.Visit(embeddingsPage, "do", "test").Body
	equal(t, shown, strings.Contains(shown, "The test failed. The endpoint answered with HTTP 401") &&
		!strings.Contains(shown, apiKey), true)
	w.awaitPage("Unavailable")
}
