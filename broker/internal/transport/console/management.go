package console

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"net/url"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

type askerKey struct{}

// route joins a route of /v1 from segments, each of which stays one.
func route(segments ...string) string {
	path := "/v1"
	for _, segment := range segments {
		path += "/" + url.PathEscape(segment)
	}
	return path
}

// ask makes a request of the management API as the visitor, so that a form has a command's checks and audit records.
func (v *request) ask(ctx context.Context, method, target string, body, answer any) error {
	var content []byte
	if body != nil {
		content = mcp.Encode(body)
	}
	r, err := http.NewRequestWithContext(context.WithValue(ctx, askerKey{}, v.SignIn.Principal), method, target,
		bytes.NewReader(content))
	if err != nil {
		return err
	}
	got := newCapture(0)
	v.console.management.ServeHTTP(got, r)
	switch {
	case got.status/100 == 3: // the mux has cleaned the path
		return errBadForm
	case got.status/100 != 2:
		return got.failure()
	case answer == nil:
		return nil
	}
	return json.Unmarshal(got.body.Bytes(), answer)
}

// change is ask for a request whose answer does not matter.
func (v *request) change(method, target string, body any) error {
	return v.ask(v.Context(), method, target, body, nil)
}

// capture keeps an answer that a page is made from.
type capture struct {
	header http.Header
	status int
	body   bytes.Buffer
	limit  int // zero is none
	cut    bool
}

func newCapture(limit int) *capture {
	return &capture{header: http.Header{}, status: http.StatusOK, limit: limit}
}

func (c *capture) Header() http.Header    { return c.header }
func (c *capture) WriteHeader(status int) { c.status = status }
func (c *capture) Flush()                 {}

func (c *capture) Write(p []byte) (int, error) {
	c.cut = c.limit > 0 && c.body.Len()+len(p) > c.limit
	if c.cut {
		return 0, io.ErrShortWrite
	}
	return c.body.Write(p)
}

// failure is the error that the body holds in the broker's form, or one that describes the status.
func (c *capture) failure() error {
	var body fault.Body
	switch {
	case json.Unmarshal(c.body.Bytes(), &body) == nil && body.Error != nil:
		return body.Error
	case c.status == http.StatusNotFound:
		return fault.New(fault.NotFound, "The console has no such page.")
	}
	return fault.New(fault.InvalidResult, "The answer is no page of HTML, and has the status %d.", c.status)
}
