package cluster

import (
	"context"
	"io"
	"log"
	"net/http"
	"net/http/httputil"

	"github.com/nexusd/nexusd/broker/internal/platform/web"
)

// forwardedHeader has the client's address. It counts only on a connection between members.
const forwardedHeader = "Nexusd-Forwarded-For"

type forwardedKey struct{}

// Forward has another member serve a public request, which that one authenticates anew. A caller that has read the body
// must put it back. After an error nothing has been written to w. WebSockets cannot be forwarded.
func (c *Cluster) Forward(w http.ResponseWriter, r *http.Request, to ID) error {
	p, err := c.reach(r.Context(), to)
	if err != nil {
		return err
	}
	proxy := httputil.ReverseProxy{
		Transport: p.transport, ErrorLog: log.New(io.Discard, "", 0), // a client that leaves is no news
		Rewrite: func(request *httputil.ProxyRequest) {
			request.Out.URL.Scheme, request.Out.URL.Host = "https", "peer"
			request.Out.Header.Set(forwardedHeader, r.RemoteAddr)
		},
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, failure error) { err = failure },
	}
	proxy.ServeHTTP(w, r)
	return noAnswer(r.Context(), err)
}

// Forwarded reports whether a request came through Forward. It must not be forwarded again.
func Forwarded(ctx context.Context) bool { return ctx.Value(forwardedKey{}) != nil }

func (c *Cluster) serveForwarded(w http.ResponseWriter, r *http.Request) {
	routes := c.public.Load()
	if routes == nil {
		web.Error(w, r, ErrNoAnswer)
		return
	}
	r = r.WithContext(context.WithValue(r.Context(), forwardedKey{}, true))
	r.RemoteAddr = r.Header.Get(forwardedHeader)
	r.Header.Del(forwardedHeader)
	routes.ServeHTTP(w, r)
}
