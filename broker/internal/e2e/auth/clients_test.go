package auth

import (
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
)

func TestAnAppOfAnySafeSchemeSignsInWithOrWithoutRedirectURI(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	web := b.SignInOwner()
	for _, uri := range []string{
		"warp://mcp/oauth2callback", "raycast://oauth?package_name=mcp", "vscodium://publisher.extension/callback",
		"com.example.app:/callback", testbed.RedirectURI,
	} {
		app := b.RegisterOAuthClient(`{"redirect_uris":["` + uri + `"]}`)
		named := app.AuthorizeURL("redirect_uri", uri)
		for _, request := range []string{named, app.AuthorizeURL("redirect_uri", "")} {
			check.Contains(t, web.Get(request).Body, uri)
			resp := web.Submit(request, "decision", "allow", "level", "full", "reach", "all")
			check.Equal(t, "the answer's address", strings.Split(resp.Header.Get("Location"), "?")[0],
				strings.Split(uri, "?")[0])
			code := resp.RedirectQuery().Get("code")
			check.Equal(t, "a wrong one", app.Exchange(code, "redirect_uri", uri+"x").Error, "invalid_grant")
			exchange := func(code, verifier string) testbed.Response {
				return app.PostForm("/oauth/token", testbed.Form("grant_type", "authorization_code",
					"client_id", app.ID, "code", code, "code_verifier", verifier))
			}
			exchange(code, testbed.PKCEVerifier+"x").Contains(t, 400, "invalid_grant")
			exchange(code+"x", testbed.PKCEVerifier).Contains(t, 400, "invalid_grant")
			exchange(code, testbed.PKCEVerifier).Contains(t, 200, "access_token")
		}
	}
	two := b.RegisterOAuthClient(`{"redirect_uris":["warp://a","warp://b"]}`)
	web.Get(two.AuthorizeURL("redirect_uri", "")).Contains(t, 400, "no redirect_uri")
}

func TestFiveProcessesRefreshAtOnceAndASixthLater(t *testing.T) {
	t.Parallel()
	check.Equal(t, "the default grace", broker.DefaultConfig().Timing.RefreshGrace, 2*time.Hour)
	b := testbed.NewBroker(t)
	app := b.NewOAuthClient("app")
	first := b.SignInOwner().Grant(app)
	held := make([]testbed.Tokens, 5)
	var processes sync.WaitGroup
	for i := range held {
		processes.Go(func() { held[i] = app.Refresh(first.Refresh) })
	}
	processes.Wait()
	for _, tokens := range held {
		check.Equal(t, "at once", b.Accepts(tokens.Access), true)
	}
	for range 40 {
		held[0] = app.Refresh(held[0].Refresh)
	}
	b.Restart()
	check.Equal(t, "the sixth", b.Accepts(app.Refresh(first.Refresh).Access), true)
}

func TestAListedOriginReachesOnlyEndpointsAndDownloads(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t, "NEXUS_ALLOWED_ORIGIN=HTTPS://App.Example:443/,chrome-extension://abc")
	anonymous := d.WithToken("")
	preflight := func(path, origin string) testbed.Response {
		return anonymous.Do(http.MethodOptions, path, "", "Origin", origin, "Access-Control-Request-Method", "GET",
			"Access-Control-Request-Headers", "authorization,mcp-param-region")
	}
	cors := func(resp testbed.Response) string {
		return fmt.Sprint(resp.Status, resp.Header["Access-Control-Allow-Origin"],
			resp.Header["Access-Control-Allow-Credentials"])
	}
	for _, origin := range []string{"https://app.example", "chrome-extension://abc"} {
		for path, status := range map[string]int{
			"/mcp": 401, "/mcp/": 401, "/nodes/n/s/mcp": 401, "/api/mcp": 401, "/artifacts/ticket/name": 404,
		} {
			allowed := preflight(path, origin)
			check.Equal(t, path, cors(allowed), "204 ["+origin+"] []")
			check.Contains(t, allowed.Header.Get("Access-Control-Allow-Headers"), "mcp-param-region")
			check.Equal(t, path, cors(anonymous.Get(path, "Origin", origin)), fmt.Sprint(status, " [", origin, "] []"))
			for _, other := range []string{"http://app.example", "https://app.example:8443", "null"} {
				preflight(path, other).Contains(t, 403, "--allowed-origin")
			}
		}
		for _, path := range []string{
			"/", "/console/", "/console/sign-in", "/oauth/authorize", "/v1/nodes", "/v1/recall", "/metrics",
			"/api/agents/presence", "/artifacts/a/..%2f..%2fv1/nodes", "/mcp/../v1/nodes",
		} {
			check.Equal(t, path, cors(preflight(path, origin)), "403 [] []")
			check.Equal(t, path, cors(d.Get(path, "Origin", origin)), "403 [] []")
		}
	}
}
