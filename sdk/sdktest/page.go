package sdktest

import (
	"io"
	"net/http"
	"net/url"
	"strings"

	"github.com/nexusd/nexusd/sdk/protocol"
)

// Page is what the owner gets for a visit, without the console's frame.
type Page struct {
	Status int
	// Body is a fragment of HTML, or an error as JSON.
	Body string
	// Target is the path and query that any redirects led to, and Notice what page.Done said on the way.
	Target, Notice string
}

// Visit gets a page as the owner. With fields, which are names and values in turn, it posts them as a form.
func (h *Host) Visit(target string, fields ...string) (got Page) {
	h.t.Helper()
	method, form := http.MethodGet, url.Values{}
	for i := 0; i < len(fields); i += 2 {
		method = http.MethodPost
		form.Add(fields[i], fields[i+1])
	}
	r, err := http.NewRequestWithContext(h.t.Context(), method, h.URL+target, strings.NewReader(form.Encode()))
	if err != nil {
		h.t.Fatal(err)
	}
	r.Header = http.Header{
		"Authorization": {"Bearer " + OwnerToken}, "Content-Type": {"application/x-www-form-urlencoded"},
	}
	resp, err := http.DefaultClient.Do(r)
	if err != nil {
		h.t.Fatal(err)
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if redirect := resp.Request.Response; err == nil && redirect != nil {
		got.Notice, err = url.QueryUnescape(redirect.Header.Get(protocol.NoticeHeader))
	}
	if err != nil {
		h.t.Fatal(err)
	}
	got.Status, got.Body, got.Target = resp.StatusCode, string(body), resp.Request.URL.RequestURI()
	return got
}
