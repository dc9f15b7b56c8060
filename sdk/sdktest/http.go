package sdktest

import (
	"context"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// Page is the result of a Visit, without the console's frame.
type Page struct {
	Status int
	// Body is a fragment of HTML, or an error as JSON.
	Body string
	// Target is the path and query that any redirects led to, and Notice what page.Done said on the way.
	Target, Notice string
}

// Visit gets a page in person. With fields, which are alternating names and values, it posts them as a form.
func (h *Host) Visit(target string, fields ...string) Page {
	h.t.Helper()
	method, form := http.MethodGet, url.Values{}
	for i := 0; i < len(fields); i += 2 {
		method = http.MethodPost
		form.Add(fields[i], fields[i+1])
	}
	header := http.Header{
		"Authorization": {"Bearer " + h.Token()}, "Content-Type": {"application/x-www-form-urlencoded"},
	}
	//nolint:bodyclose // send closes it
	resp, body := h.send(http.DefaultClient.Do, method, target, header, form.Encode())
	got := Page{Status: resp.StatusCode, Body: body, Target: resp.Request.URL.RequestURI()}
	if redirect := resp.Request.Response; redirect != nil {
		notice, err := url.QueryUnescape(redirect.Header.Get(protocol.NoticeHeader))
		h.must(err)
		got.Notice = notice
	}
	return got
}

const nodeTokenPrefix = "sdktest-dock:" //nolint:gosec // opens only a host in memory

// NodeToken returns the bearer token of an AgentDock node with this name, the id node_NAME, and these permissions.
func NodeToken(name string, permissions ...string) string {
	return nodeTokenPrefix + name + ":" + strings.Join(permissions, " ")
}

// CallBack sends a request, such as "GET /v1/hello", as the AgentDock node "dock",
// with the id node_dock and these permissions, each as PLUGIN.NAME.
func (h *Host) CallBack(request, body string, permissions ...string) (status int, answer string) {
	h.t.Helper()
	method, target, _ := strings.Cut(request, " ")
	header := http.Header{"Authorization": {"Bearer " + NodeToken("dock", permissions...) + ":" + h.as.holder()}}
	// RoundTrip, because a node follows no redirect.
	//nolint:bodyclose // send closes it
	resp, answer := h.send(http.DefaultTransport.RoundTrip, method, target, header, body)
	return resp.StatusCode, answer
}

// send makes a request and reads the whole answer. A failure ends the test.
func (h *Host) send(
	do func(*http.Request) (*http.Response, error), method, target string, header http.Header, body string,
) (*http.Response, string) {
	h.t.Helper()
	r, err := http.NewRequestWithContext(h.t.Context(), method, h.URL+target, strings.NewReader(body))
	h.must(err)
	r.Header = header
	resp, err := do(r)
	h.must(err)
	defer resp.Body.Close()
	answer, err := io.ReadAll(resp.Body)
	h.must(err)
	return resp, string(answer)
}

// OwnerToken is the bearer token of the first user at Host.URL.
const OwnerToken = "sdktest-owner"

// bearer returns the person or the node whose token this is.
func (h *Host) bearer(secret string, p *installed) (hostcore.Caller, bool) {
	holder, known := strings.CutPrefix(secret, signInPrefix)
	caller := h.known(parseHolder(holder), p)
	if rest, isNode := strings.CutPrefix(secret, nodeTokenPrefix); isNode {
		parts := append(strings.SplitN(rest, ":", 3), "", "")
		caller, known = h.known(parseHolder(parts[2]), p), true
		caller.Kind, caller.ID, caller.Name = protocol.Node, "node_"+parts[0], parts[0]
		caller.Permissions = strings.Fields(parts[1])
	}
	return caller, (known || secret == OwnerToken) && !caller.User.GetDisabled()
}

func (h *Host) serveHTTP(w http.ResponseWriter, r *http.Request) {
	plugins := h.all()
	i := slices.IndexFunc(plugins, func(p *installed) bool {
		return slices.Contains(p.Prefixes, hostcore.RoutePrefix(r.URL.Path))
	})
	if i < 0 {
		http.NotFound(w, r)
		return
	}
	p := plugins[i]
	route, otherwise := p.RouteOf(r)
	if route == nil {
		otherwise.ServeHTTP(w, r)
		return
	}
	secret := strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")
	caller, valid, err := p.state.AuthenticateRoute(route, secret, func(audience string) (hostcore.Caller, bool) {
		caller, known := h.bearer(secret, p)
		isPerson := audience == protocol.Owner || audience == protocol.Member
		return caller, known && (caller.Kind == audience || isPerson && caller.Kind != protocol.Node)
	})
	if err != nil {
		http.Error(w, err.Error(), http.StatusUnauthorized)
		return
	}
	caller = h.within(caller, p.Declaration)
	if err := p.AdmitRoute(caller, route, r.Method); err != nil {
		sdk.WriteError(w, err)
		return
	}
	if route.Endpoint != "" {
		http.Error(w, "sdktest speaks no MCP; use Host.Call.", http.StatusNotImplemented)
		return
	}
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	defer context.AfterFunc(valid, cancel)()
	if u := h.user(caller.User.GetId()); u != nil {
		defer context.AfterFunc(u.active, cancel)()
	}
	r = r.WithContext(ctx)
	r.Body = http.MaxBytesReader(w, r.Body, maxRequest)
	err = p.Relay(w, r, caller, func(part []byte) error {
		if _, err := w.Write(part); err != nil {
			return err
		}
		return http.NewResponseController(w).Flush()
	})
	if sdk.Code(err) == fault.RequestTooLarge {
		http.Error(w, err.Error(), http.StatusRequestEntityTooLarge)
	} else if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
	}
}

// Contains ends the test unless text has each of parts.
func Contains(t testing.TB, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Fatalf("missing %q in: %.3000s", part, text)
		}
	}
}

// Lacks ends the test if text has any of parts.
func Lacks(t testing.TB, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if strings.Contains(text, part) {
			t.Fatalf("found %q in: %.3000s", part, text)
		}
	}
}
