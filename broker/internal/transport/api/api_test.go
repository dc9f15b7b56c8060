package api

import (
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/broker/internal/transport/edge"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/openapi"
)

type echo struct{ Pattern, Name, Query, Body string }

// echoClient returns a client whose broker answers one pattern with what it was sent.
func echoClient(t *testing.T, pattern string) *Client {
	client := &Client{DataDir: t.TempDir()}
	listener, err := edge.ListenLocal(client.DataDir)
	if err != nil {
		t.Fatal(err)
	}
	mux := http.NewServeMux()
	mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body) // the test compares it
		web.JSON(w, http.StatusOK, echo{r.Pattern, r.PathValue("name"), r.URL.RawQuery, string(body)})
	})
	server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: mux, ReadHeaderTimeout: time.Minute}}
	server.Start()
	t.Cleanup(server.Close)
	return client
}

func TestACallReachesItsOwnRoute(t *testing.T) {
	route := Route[[]int, echo]{Pattern: "PUT /v1/{group}/things/{name}"}
	client := echoClient(t, route.Pattern)
	for _, name := range []string{"plain", "a/b", "a?b#c", "50%", "{name}", "../up"} {
		got, err := route.WithQuery(url.Values{"q": {"1"}}).Send(t.Context(), client, []int{7}, "{name}", name)
		if want := (echo{route.Pattern, name, "q=1", "[7]"}); err != nil || got != want {
			t.Errorf("got %v, %v; want %v", got, err, want)
		}
	}
	if _, err := route.Call(t.Context(), client, "group", ".."); !fault.Is(err, fault.InvalidArgument) {
		t.Errorf("dots: got %v", err)
	}
	if _, err := route.Call(t.Context(), client, "group"); err == nil {
		t.Error("a missing argument is accepted")
	}
}

func TestEveryManagementRouteIsServed(t *testing.T) {
	mux := &web.Mux{}
	new(API).Register(mux, nil)
	for _, e := range endpoints(ownRoutes) {
		managed := e.Auth == openapi.Owner || e.Auth == openapi.Host
		if slices.Contains(mux.Patterns, e.Pattern) != managed {
			t.Errorf("%s: served is not %v", e.Pattern, managed)
		}
	}
}
