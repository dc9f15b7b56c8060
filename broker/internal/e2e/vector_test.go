package e2e

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"syscall"
	"testing"
)

const vectorKey = "sk-vector-0123456789abcdef"

// newKeyedEndpoint gives each text the same vector. Like real ones, it echoes a key that it refuses.
func newKeyedEndpoint(t *testing.T) string {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if key := r.Header.Get("Authorization"); key != "Bearer "+vectorKey || r.URL.Path != "/v1/embeddings" {
			http.Error(w, "Incorrect API key provided: "+key, http.StatusUnauthorized)
			return
		}
		var data []string
		for i := range decode[struct{ Input []string }](string(value(io.ReadAll(r.Body)))).Input {
			data = append(data, fmt.Sprintf(`{"index":%d,"embedding":[1,2,3]}`, i))
		}
		fmt.Fprintf(w, `{"data":[%s]}`, strings.Join(data, ","))
	}))
	t.Cleanup(server.Close)
	return server.URL
}

func TestVectorIsOffUntilItIsSetUp(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	contains(t, h.sh("nexusd vector status"), "recall", "workflow", "not_configured",
		"nexusd plugin config vector endpoint=URL")
	contains(t, h.refused("nexusd vector test"), "No embeddings endpoint is set")
	contains(t, h.refused("nexusd vector rebuild"), "No embeddings endpoint is set")
	contains(t, h.refused("nexusd plugin config vector endpoint=http://me:pw@127.0.0.1"), "set api_key instead")
	contains(t, h.refused("nexusd plugin config vector batch_size=0"), "batch_size must be from 1 to 128")
	equal(t, "an MCP token on the owner's route", h.get("/v1/vector/status").status, http.StatusUnauthorized)
}

func TestVectorUsesItsKeyAndNeverShowsIt(t *testing.T) {
	t.Parallel()
	address, h := newKeyedEndpoint(t), newHub(t)
	shown := h.sh("echo " + vectorKey + "-wrong | nexusd plugin config vector api_key=- model=tiny endpoint=" +
		address + "/v1/")
	shown += h.refused("nexusd vector test") + h.refused("nexusd vector test --json") + h.sh("nexusd vector status")
	contains(t, shown, "(secret, set)", "HTTP 401. Check api_key.", `"ok": false`, "unavailable")

	shown += h.sh("echo " + vectorKey + " | nexusd plugin config vector --json api_key=-")
	contains(t, h.sh("nexusd vector test"), "tiny gave 3 dimensions")
	h.crashPlugin("vector")
	firstBroker := h.broker
	h.crashBroker()
	contains(t, h.sh("nexusd vector test --json"), `"ok": true`, `"model": "tiny"`, `"dimension": 3`, `"latency_ms"`,
		`"message"`)

	shown += h.sh("nexusd vector status --json") + h.sh("nexusd plugin list --json") + h.sh("nexusd audit --json")
	h.broker.end(syscall.SIGTERM)
	lacks(t, shown+firstBroker.output.String()+h.broker.output.String(), vectorKey)
	equal(t, "files with the key", fmt.Sprint(h.onDisk(vectorKey)), "[]")
}

func TestVectorRebuildSaysWhatHoldsItUp(t *testing.T) {
	t.Parallel()
	address, h := newKeyedEndpoint(t), newHub(t)
	h.sh("nexusd plugin disable recall")
	h.sh("nexusd plugin config vector model=tiny api_key=" + vectorKey + " endpoint=" + address)
	contains(t, h.refused("nexusd vector rebuild --source recall"), "held up",
		"The plugin recall does not give its changes")
	contains(t, h.refused("nexusd vector rebuild --source notes"), "The sources are recall and workflow")
	h.sh("nexusd plugin restart vector")
	started := h.sh("nexusd vector rebuild --source recall --prefix recall/cards/ --no-wait --json")
	contains(t, started, `"source": "recall"`, `"state": "building"`, `"endpoint": "`+address+`/v1/embeddings"`)
	lacks(t, started, `"source": "workflow"`)
	contains(t, h.sh("nexusd audit"), "vector.rebuild")
	equal(t, "state", h.plugin("vector").State, "running")
}
