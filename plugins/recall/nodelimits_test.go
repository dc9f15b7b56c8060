package recall

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/nexusd/nexusd/sdk/sdktest"
)

func TestANodeThatReadsMuchLeavesAnothersEditProtected(t *testing.T) {
	const (
		documents = 4100
		path      = "recall/docs/inbox/a.md"
	)
	m := newMemory(t)
	batch := Batch{}
	for i := range documents {
		batch.add(File{Path: fmt.Sprintf("recall/%d.md", i), Content: []byte("x")})
	}
	equal(t, "import", m.do(t.Context(), http.MethodPost, ImportPath, batch, &ImportAnswer{}), nil)
	m.put(path, "one")
	for _, file := range batch.Files {
		request, _ := http.NewRequestWithContext(t.Context(), http.MethodHead, m.URL+"/v1/recall/"+file.Path, nil)
		request.Header.Set("Authorization", "Bearer "+sdktest.NodeToken("greedy"))
		response, err := http.DefaultClient.Do(request)
		equal(t, "reading", err, nil)
		equal(t, "closing", response.Body.Close(), nil)
		equal(t, "its status", response.StatusCode, http.StatusOK)
	}
	read := m.back(200, "GET /v1/recall/"+path, nil).text("recall.content")
	m.write("append", path, "append", "two")
	m.back(409, "POST /v1/recall", whole(path, read+"three"))
}
