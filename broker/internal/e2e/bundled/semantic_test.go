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
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

type searchAnswer struct {
	Mode    string `json:"search_mode"`
	Note    string
	Results []struct{ Path, Snippet string }
}

func checkReranking(t *testing.T, d *testbed.Daemon, search func(string) searchAnswer) {
	var received check.Transcript
	reranker := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var results []string
		for i, text := range must.Decode[struct{ Documents []string }](string(must.Get(io.ReadAll(r.Body)))).Documents {
			fmt.Fprintln(&received, text)
			results = append(results,
				fmt.Sprintf(`{"index":%d,"relevance_score":%d}`, i, 10*strings.Count(text, "kitten")-5))
		}
		fmt.Fprintf(w, `{"results":[%s]}`, strings.Join(results, ","))
	}))
	defer reranker.Close()
	const query = "feed or oil the vehicle"
	first := func(path, note string) {
		check.Eventually(t, path+" first", func() bool {
			found := search(query)
			return found.Mode == "hybrid" && found.Results[0].Path == path && strings.Contains(found.Note, note)
		})
	}
	first("recall/house.md", "")
	d.Sh("nexusd plugin config vector rerank_api_key=stored rerank_endpoint=" + reranker.URL)
	first("recall/pets.md", "")
	check.Lacks(t, received.String(), "hush", "user-confirmed")
	check.Contains(t, d.Sh("nexusd vector test"), "Reranking")
	check.Contains(t, d.ShFails("nexusd plugin config vector rerank_endpoint=http://127.0.0.1:1"), "The stored API key")
	reranker.Close()
	first("recall/house.md", "not reranked")
	check.Contains(t, d.Sh("nexusd vector status"), "not reranked for now")
}

func TestVectorsServeRecallAndWorkflowAndNeverPrivateNotes(t *testing.T) {
	t.Parallel()
	embeddings := mock.NewEmbeddings(t)
	d := testbed.NewDaemon(t)
	search := func(query string) searchAnswer { return must.Decode[searchAnswer](d.RecallSearch(query)) }
	d.Call("private_note_manage",
		`{"action":"write","confirmed":true,"title":"hushtitle","content":"hushbody vehicle"}`).Text(t)
	d.RecallEdit("create", "recall/pets.md", `"content":"# Pets\n\nFeed the kitten."`).Text(t)
	d.Call("workflow_template_manage",
		`{"action":"publish","template":{"id":"wash","version":"1.0.0","title":"Wash the vehicle",`+
			`"completion_conditions":["clean"],"steps":[{"id":"a","title":"Wash","phase":"execute"}]}}`).Text(t)
	check.Equal(t, "without an endpoint", search("feline").Mode+fmt.Sprint(len(search("feline").Results)), "lexical0")

	d.Sh("nexusd plugin config vector model=tiny endpoint=" + embeddings.URL)
	d.RecallEdit("create", "recall/house.md", must.Encode("content")+":"+
		must.Encode("# House\n\n"+strings.Repeat("Sweep the floor. ", 200)+"\n\n## Garage\n\nOil the vehicle.")).Text(t)
	check.Eventually(t, "a hit by meaning", func() bool {
		found := search("automobile")
		return len(found.Results) > 0 && found.Results[0].Path == "recall/house.md"
	})
	check.Contains(t, search("automobile").Results[0].Snippet, "Oil the vehicle")
	for _, action := range []string{"reindex", "reindex_cards"} {
		check.Contains(t, d.Call("recall_maintain", `{"action":"`+action+`"}`).Text(t), `"count":2`, `"dimension":3`,
			`"state":"ready"`)
	}
	check.Contains(t, d.Call("recall_maintain", `{"action":"embedding_status"}`).Text(t), `"reachable":true`,
		`"model":"tiny"`)
	check.Contains(t, d.Sh("nexusd vector rebuild"), "2 of 2", "1 of 1")
	check.Contains(t, d.Sh("nexusd vector rebuild --prefix recal/"), `nothing to rebuild`, `"recal/"`)
	check.Contains(t, d.Call("workflow_template_manage", `{"action":"match","goal":"automobile"}`).Text(t),
		`"id":"wash"`, "vector:")
	check.Lacks(t, embeddings.Texts.String(), "hush", "user-confirmed")

	lexicalOnly := func(when string) {
		found := search("kitten")
		check.Equal(t, when, fmt.Sprint(found.Mode, len(found.Results), strings.Contains(found.Note, "lexical only")),
			"lexical1 true")
	}
	checkReranking(t, d, search)
	embeddings.Down.Store(true)
	lexicalOnly("with the endpoint down")
	embeddings.Down.Store(false)
	check.Eventually(t, "vectors again", func() bool { return search("feline").Mode == "hybrid" })
	frozen := d.Plugin("vector").PID
	testbed.Freeze(t, frozen)
	lexicalOnly("with the plugin frozen")
	must.Do(syscall.Kill(frozen, syscall.SIGCONT))
	d.Sh("nexusd plugin disable vector && nexusd plugin restart recall")
	lexicalOnly("with the plugin stopped")
}
