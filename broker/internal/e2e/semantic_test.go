package e2e

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
)

// thesaurus is an embeddings endpoint for which a few words mean the same.
type thesaurus struct {
	url   string
	down  atomic.Bool
	texts transcript
}

func newThesaurus(t *testing.T) *thesaurus {
	return serveThesaurus(t, value(net.Listen("tcp", "127.0.0.1:0")))
}

func serveThesaurus(t *testing.T, listener net.Listener) *thesaurus {
	th := &thesaurus{}
	server := &httptest.Server{Listener: listener,
		Config: &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if th.down.Load() {
				w.WriteHeader(http.StatusServiceUnavailable)
				return
			}
			var data []string
			for i, text := range decode[struct{ Input []string }](string(value(io.ReadAll(r.Body)))).Input {
				fmt.Fprintln(&th.texts, text)
				count := func(a, b string) int { return 10 * (strings.Count(text, a) + strings.Count(text, b)) }
				data = append(data, fmt.Sprintf(`{"index":%d,"embedding":[%d,%d,1]}`, i, count("automobile", "vehicle"),
					count("feline", "kitten")))
			}
			fmt.Fprintf(w, `{"data":[%s]}`, strings.Join(data, ","))
		})}}
	server.Start()
	t.Cleanup(server.Close)
	th.url = server.URL
	return th
}

type searchAnswer struct {
	Mode    string `json:"search_mode"`
	Note    string
	Results []struct{ Path, Snippet string }
}

func TestVectorsServeRecallAndWorkflowAndNeverPrivateNotes(t *testing.T) {
	t.Parallel()
	th, h := newThesaurus(t), newHub(t)
	search := func(query string) searchAnswer { return decode[searchAnswer](h.recallSearch(query)) }
	h.call("private_note_manage",
		`{"action":"write","confirmed":true,"title":"hushtitle","content":"hushbody vehicle"}`).text(t)
	h.recallEdit("create", "recall/pets.md", `"content":"# Pets\n\nFeed the kitten."`).text(t)
	h.call("workflow_template_manage",
		`{"action":"publish","template":{"id":"wash","version":"1.0.0","title":"Wash the vehicle",`+
			`"completion_conditions":["clean"],"steps":[{"id":"a","title":"Wash","phase":"execute"}]}}`).text(t)
	equal(t, "without an endpoint", search("feline").Mode+fmt.Sprint(len(search("feline").Results)), "lexical0")

	h.sh("nexusd plugin config vector model=tiny endpoint=" + th.url)
	h.recallEdit("create", "recall/house.md", encode("content")+":"+
		encode("# House\n\n"+strings.Repeat("Sweep the floor. ", 200)+"\n\n## Garage\n\nOil the vehicle.")).text(t)
	eventually(t, "a hit by meaning", func() bool {
		found := search("automobile")
		return len(found.Results) > 0 && found.Results[0].Path == "recall/house.md"
	})
	contains(t, search("automobile").Results[0].Snippet, "Oil the vehicle")
	for _, action := range []string{"reindex", "reindex_cards"} {
		contains(t, h.call("recall_maintain", `{"action":"`+action+`"}`).text(t), `"count":2`, `"dimension":3`,
			`"state":"ready"`)
	}
	contains(t, h.call("recall_maintain", `{"action":"embedding_status"}`).text(t), `"reachable":true`,
		`"model":"tiny"`)
	contains(t, h.sh("nexusd vector rebuild"), "2 of 2", "1 of 1")
	contains(t, h.call("workflow_template_manage", `{"action":"match","goal":"automobile"}`).text(t), `"id":"wash"`,
		"vector:")
	lacks(t, th.texts.String(), "hush", "user-confirmed")

	lexicalOnly := func(when string) {
		found := search("kitten")
		equal(t, when, fmt.Sprint(found.Mode, len(found.Results), strings.Contains(found.Note, "lexical only")),
			"lexical1 true")
	}
	th.down.Store(true)
	lexicalOnly("with the endpoint down")
	th.down.Store(false)
	eventually(t, "vectors again", func() bool { return search("feline").Mode == "hybrid" })
	frozen := h.plugin("vector").PID
	must(syscall.Kill(frozen, syscall.SIGSTOP))
	lexicalOnly("with the plugin frozen")
	must(syscall.Kill(frozen, syscall.SIGCONT))
	h.sh("nexusd plugin disable vector && nexusd plugin restart recall")
	lexicalOnly("with the plugin stopped")
}
