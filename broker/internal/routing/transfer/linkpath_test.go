package transfer

import "testing"

func TestALinksPathStaysOnTheRoutesOfLinks(t *testing.T) {
	for link, want := range map[string]string{
		"/artifacts/t/a%20b?q": "/artifacts/t/a%20b", `/artifacts/..\v1`: "/artifacts/..%5Cv1",
		"/artifacts/../v1/nodes": "", "/artifacts/%2e%2E/console": "", "/v1/nodes": "", "/artifacts/%": "",
	} {
		if got, err := LinkPath("https://broker.example" + link); got != want || (err != nil) != (want == "") {
			t.Errorf("%s: got %q, %v", link, got, err)
		}
	}
}
