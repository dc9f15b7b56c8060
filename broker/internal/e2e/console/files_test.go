package console

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestTheFileBrowserListsFindsAndDownloads(t *testing.T) {
	t.Parallel()
	b, web, ad := setUpAgentDock(t)
	reading, writing := t.TempDir(), t.TempDir()
	must.Do(os.MkdirAll(reading+"/a & b/deep", 0o700))
	for i := range 201 {
		must.Do(os.WriteFile(fmt.Sprintf("%s/a & b/%03d.txt", reading, i), nil, 0o600))
	}
	must.Do(os.WriteFile(reading+"/a & b/deep/<b>[1].txt", []byte("content"), 0o600))
	must.Do(os.WriteFile(reading+"/.env", nil, 0o600))
	n := b.NewNode("nas", agentlink.Config{Shares: []string{reading}, WriteShares: []string{writing}})
	files := "/console/files?node=" + n.NodeID

	top := getRegion(web, files).Body
	check.Lacks(t, top, ".env", "Upload to this folder")
	check.Contains(
		t,
		getRegion(web, linkIn(t, top, filepath.Base(writing))).Body,
		"Upload to this folder",
		"nothing to show",
	)
	first := getRegion(web, linkIn(t, top, "<bdi>a &amp; b")).Body
	check.Contains(t, first, "199.txt")
	check.Lacks(t, first, "200.txt")
	check.Contains(t, getRegion(web, linkIn(t, first, "Next page")).Body, "200.txt", "deep", "First page")
	check.Contains(t, getRegion(web, files+"&q=%5B1%5D").Body, "a &amp; b/deep/&lt;b&gt;[1].txt", "7 B")

	link := web.Submit(files, "do", "download", "path", "a & b/deep/<b>[1].txt").Header.Get("Location")
	b.Get(link).Equals(t, http.StatusOK, "content")
	web.Submit(files, "do", "download", "path", ".env").Contains(t, http.StatusBadRequest, "hidden")
	upload := func(dir, name string) testbed.Response {
		return web.Submit(files, "do", "upload", "path", dir, "name", name, "size", "1", "modified",
			"2020-01-01T00:00:00Z")
	}
	upload(reading, "x").Contains(t, http.StatusBadRequest, "for reading only")
	check.Equal(t, "the upload", b.Do(http.MethodPut, upload(writing, "x").Header.Get("Location"), "y").Status, 201)
	upload(writing, "x").Contains(t, http.StatusBadRequest, "exists already", "Replace files that exist")
	check.Contains(t, getRegion(web, files+"&path=/").Body, "outside the shared folders")

	for _, id := range []string{ad.ID, b.NewNode("bare", agentlink.Config{}).NodeID} {
		check.Contains(t, getRegion(web, "/console/files?node="+id).Body, "shares no folder")
	}
}
