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
	for _, filter := range [][2]string{{"recall", "notes/"}, {"", "typo"}, {"workflow", "note/"}, {"workflow", ""}} {
		shown := w.host.Visit(embeddingsPage, "do", "rebuild", "source", filter[0], "prefix", filter[1])
		equal(t, fmt.Sprint(filter, shown.Body),
			fmt.Sprint(shown.Notice, shown.Status, strings.Contains(shown.Body, "nothing to rebuild")), "400 true")
	}
	audited := len(w.host.Audited())
	equal(t, "the notice",
		w.host.Visit(embeddingsPage, "do", "rebuild", "source", "recall", "prefix", "note/2").Notice != "", true)
	w.awaitReady()
	equal(t, "embedded again, and audited", fmt.Sprint(w.server.takeTexts(), w.host.Audited()[audited:]),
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
	report, err := w.host.TestSettings(vectors.Plugin, nil)
	w.must(err)
	sdktest.Contains(t, report, "first gave 256 dimensions")

	w.server.setFault(failing(http.StatusUnauthorized, "", always))
	_, err = w.host.TestSettings(vectors.Plugin, nil)
	sdktest.Contains(t, sdk.Message(err), "The test failed. The endpoint answered with HTTP 401")
	sdktest.Lacks(t, sdk.Message(err), apiKey)
	w.awaitPage("Unavailable")
}

func TestTypedSettingsAreTriedAndNotKept(t *testing.T) {
	w := newFixture(t)
	_, err := w.host.TestSettings(vectors.Plugin, values{"model": "typed"})
	sdktest.Contains(t, sdk.Message(err), "Enter an endpoint and a model")
	_, err = w.host.TestSettings(vectors.Plugin, values{"endpoint": "ftp://a", "model": "typed"})
	sdktest.Contains(t, sdk.Message(err), "http or https")

	w.recall.write(notes(2)...)
	w.turnOn(nil)
	w.awaitReady()
	w.server.takeTexts()
	other := newServer(t)
	other.setDimension(8)
	report, err := w.host.TestSettings(vectors.Plugin,
		values{"endpoint": other.url, "model": "typed", "enabled": false})
	w.must(err)
	sdktest.Contains(t, report, "typed gave 8 dimensions")
	other.setFault(failing(http.StatusNotFound, "", always))
	_, err = w.host.TestSettings(vectors.Plugin, values{"endpoint": other.url})
	sdktest.Contains(t, sdk.Message(err), "HTTP 404")

	status := w.status()
	equal(t, "what is in use", fmt.Sprint(status.State, status.Model, status.Dimension, w.server.takeTexts()),
		"readyfirst256 []")
	equal(t, "what the typed endpoint got", len(other.takeTexts()), 0)
}
