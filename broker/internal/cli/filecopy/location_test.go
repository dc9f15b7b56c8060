package filecopy

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"net/url"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

func TestARemoteBrokerCannotChooseWhereACopyGoes(t *testing.T) {
	for name, want := range map[string]string{"NAS": "NAS", ".ssh": "nas", "../x": "nas", `a\b`: "nas", "": "nas"} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			must.Do(json.NewEncoder(w).Encode(map[string]string{"id": "node_1", "name": name}))
		}))
		c := copier{Options{Client: &api.Client{Remote: api.NewRemote(must.Get(url.Parse(server.URL)), nil)}}}
		source := parseLocation("linux", "nas:")
		must.Do(c.findNode(t.Context(), &source))
		check.Equal(t, "the copy of a node named "+name, copyName(source), want)
		server.Close()
	}
}
