package bundled

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"syscall"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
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
		for i := range must.Decode[struct{ Input []string }](string(must.Get(io.ReadAll(r.Body)))).Input {
			data = append(data, fmt.Sprintf(`{"index":%d,"embedding":[1,2,3]}`, i))
		}
		fmt.Fprintf(w, `{"data":[%s]}`, strings.Join(data, ","))
	}))
	t.Cleanup(server.Close)
	return server.URL
}

func TestVectorIsOffUntilItIsSetUp(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	check.Contains(t, d.Sh("nexusd vector status"), "recall", "workflow", "not_configured",
		"nexusd plugin config vector endpoint=URL")
	check.Contains(t, d.ShFails("nexusd vector test"), "No embeddings endpoint is set")
	check.Contains(t, d.ShFails("nexusd vector rebuild"), "No embeddings endpoint is set")
	check.Contains(t, d.ShFails("nexusd plugin config vector endpoint=http://me:pw@127.0.0.1"), "set api_key instead")
	check.Contains(t, d.ShFails("nexusd plugin config vector batch_size=0"), "batch_size must be from 1 to 128")
	check.Equal(t, "an MCP token on the owner's route", d.Get("/v1/vector/status").Status, http.StatusUnauthorized)
}

func TestVectorUsesItsKeyAndNeverShowsIt(t *testing.T) {
	t.Parallel()
	address := newKeyedEndpoint(t)
	d := testbed.NewDaemon(t)
	shown := d.Sh("echo " + vectorKey + "-wrong | nexusd plugin config vector api_key=- model=tiny endpoint=" +
		address + "/v1/")
	shown += d.ShFails("nexusd vector test") + d.ShFails("nexusd vector test --json") + d.Sh("nexusd vector status")
	check.Contains(t, shown, "(secret, set)", "HTTP 401. Check api_key.", `"ok": false`, "unavailable")

	shown += d.Sh("echo " + vectorKey + " | nexusd plugin config vector --json api_key=-")
	check.Contains(t, d.Sh("nexusd vector test"), "tiny gave 3 dimensions")
	crashPlugin(d, "vector")
	firstBroker := d.Process
	d.CrashAndRestart()
	check.Contains(t, d.Sh("nexusd vector test --json"),
		`"ok": true`, `"model": "tiny"`, `"dimension": 3`, `"latency_ms"`, `"message"`)

	shown += d.Sh("nexusd vector status --json") + d.Sh("nexusd plugin list --json") + d.Sh("nexusd audit --json")
	d.Process.Stop(syscall.SIGTERM)
	check.Lacks(t, shown+firstBroker.Output.String()+d.Process.Output.String(), vectorKey)
	check.Equal(t, "files with the key", fmt.Sprint(d.FilesContaining(vectorKey)), "[]")
}

func TestVectorRebuildSaysWhatHoldsItUp(t *testing.T) {
	t.Parallel()
	address := newKeyedEndpoint(t)
	d := testbed.NewDaemon(t)
	d.Sh("nexusd plugin disable recall")
	d.Sh("nexusd plugin config vector model=tiny api_key=" + vectorKey + " endpoint=" + address)
	check.Contains(t, d.ShFails("nexusd vector rebuild --source recall"), "held up",
		"The plugin recall does not give its changes")
	check.Contains(t, d.ShFails("nexusd vector rebuild --source notes"), "The sources are recall and workflow")
	d.Sh("nexusd plugin restart vector")
	started := d.Sh("nexusd vector rebuild --source recall --prefix recall/cards/ --no-wait --json")
	check.Contains(t, started, `"source": "recall"`, `"state": "building"`, `"endpoint": "`+address+`/v1/embeddings"`)
	check.Lacks(t, started, `"source": "workflow"`)
	check.Contains(t, d.Sh("nexusd audit"), "vector.rebuild")
	check.Equal(t, "state", d.Plugin("vector").State, "running")
}
