package recall

import (
	"context"
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/nexusd/nexusd/sdk"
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
	equal(t, "import", m.do(t.Context(), ImportPath, batch, &ImportAnswer{}), nil)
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

func TestAnIdleNodeLosesItsReadsAndKeepsItsQuota(t *testing.T) {
	// Only a handler's context has a caller.
	contexts := make(chan context.Context, 1)
	p := sdk.New("probe")
	sdk.AddTool(p, sdk.Tool{Name: "probe"}, func(ctx context.Context, _ struct{}) (result, error) {
		contexts <- ctx
		return result{}, nil
	})
	newMemory(t, p).call("probe", args{})
	ctx := <-contexts

	c := &callbacks{nodes: map[string]*nodeState{}}
	node := c.node(ctx)
	node.reads.Add("recall/a.md", recentRead{1, time.Now()})
	node.quota.ReserveN(time.Now(), dailyBytes)

	c.swept = time.Time{}
	equal(t, "reads while it is active", c.node(ctx).reads.Len(), 1)

	c.swept = time.Time{}
	node.used = time.Now().Add(-2 * readTTL)
	equal(t, "reads once it was idle", c.node(ctx).reads.Len(), 0)
	equal(t, "its quota is still spent", c.node(ctx).quota.Tokens() < dailyBytes/2, true)
}
