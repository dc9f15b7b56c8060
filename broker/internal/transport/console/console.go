// Package console serves the owner's pages, and frames those of plugins. It holds no rules: it translates pages and
// forms into operations of package admin, and tool calls into calls of the pipeline.
package console

import (
	"embed"
	"fmt"
	"strings"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/sync/singleflight"

	"github.com/nexusd/nexusd/broker/internal/core/owner"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/service/trend"
	"github.com/nexusd/nexusd/broker/internal/transport/edge"
	"github.com/nexusd/nexusd/broker/internal/transport/oauth"
)

const (
	homePath     = "/console"
	signInPath   = homePath + "/sign-in"
	accountPath  = homePath + "/account"
	accessPath   = homePath + "/access"
	activityPath = homePath + "/activity"
	toolsPath    = homePath + "/tools"
	nodesPath    = homePath + "/nodes"
	pairPath     = homePath + "/pair"
	pluginsPath  = homePath + "/plugins"
)

//go:embed pages static
var files embed.FS

// Options are the parts that the pages reach.
type Options struct {
	Admin *admin.Service
	Calls *call.Pipeline
	// Owner signs browsers in, and keeps their cookies.
	Owner              *owner.Account
	OAuth              *oauth.Server
	Edge               *edge.Edge
	Trend              *trend.Trend
	Limits             web.BodyLimits
	Version, PublicURL string
	// Timeout is how long a page waits to read from a node or a plugin.
	Timeout time.Duration
}

// Console is the pages.
type Console struct {
	Options
	notices     *lru.Cache[string, string]   // by sign-in, until its next page
	summaries   *lru.Cache[string, *summary] // by node
	summarizing singleflight.Group
}

// New returns the console.
func New(opts Options) *Console {
	c := &Console{Options: opts}
	c.notices, _ = lru.New[string, string](128) // fails only for a size below 1
	c.summaries, _ = lru.New[string, *summary](512)
	return c
}

// handler answers a request, or returns the error to show.
type handler func(*request) error

// actions handle a page's forms, by their field "do". If one fails, the page shows why.
type actions map[string]handler

// Register adds the pages.
func (c *Console) Register(mux *web.Mux) {
	mux.Handle("GET "+staticPath+"{version}/{file}", serveStatic)
	public := func(pattern string, serve handler) { mux.Handle(pattern, c.handle(anonymous(serve))) }
	private := func(pattern string, serve handler) { mux.Handle(pattern, c.handle(signedIn(serve))) }
	page := func(path string, show handler, forms actions) {
		private("GET "+path, show)
		if forms != nil {
			private("POST "+path, func(r *request) error { return r.submit(forms, show) })
		}
	}
	public("GET /{$}", showLanding)
	public("GET "+owner.InvitationPath, acceptInvitation)
	public("GET "+owner.SetUpPath, showSetUp)
	public("POST "+owner.SetUpPath, setUp)
	public("GET "+signInPath, showSignIn)
	public("POST "+signInPath, signIn)
	public("POST "+oauth.AuthorizePath, consent)
	private("GET "+oauth.AuthorizePath, showConsent)
	private("POST "+homePath+"/sign-out", signOut)
	private("GET "+homePath+"/", showNotFound)

	approvals := actions{"allow": decide, "deny": decide}
	page(homePath, showOverview, approvals)
	page(activityPath, showActivity, approvals)
	page(activityPath+"/waiting", func(r *request) error { return r.show("waiting.html", nil) }, nil)
	page(toolsPath, showTools, nil)
	page(toolsPath+"/{tool}", showTool, actions{"call": callTool})
	registerNodePages(page)
	page(accountPath, showAccount,
		actions{"password": changePassword, "end": endSignIn, "second-factor-off": disableSecondFactor})
	page(accountPath+"/second-factor", showSecondFactor, actions{"enable": enableSecondFactor})
	page(accessPath, showAccess, actions{"revoke": revoke})
	page(accessPath+"/token", showTokenForm, actions{"create": createToken})
	page(accessPath+"/edit/{id}", showCredential, actions{"save": editCredential})
	page(nodesPath, showNodes, nil)
	page(nodesPath+"/{node}", showNode,
		actions{"save": saveNode, "enable": switchNode, "disable": switchNode, "remove": removeNode})
	page(pairPath, showPairing, actions{"create": createPairing})
	page(pairPath+"/arrivals", showNewNodes, nil)
	page(pluginsPath, showPlugins, nil)
	page(pluginsPath+"/{plugin}", showPlugin, actions{
		"restart": controlPlugin, "enable": controlPlugin, "disable": controlPlugin, "remove": removePlugin,
		settingsAction: func(r *request) error { return r.saveSettings(r.PathValue("plugin")) },
	})
}

// showLanding leaves it to the script where to go, since only a browser sees the part of a link after "#".
func showLanding(r *request) error {
	if strings.Contains(r.Header.Get("Accept"), "text/html") {
		return r.show("landing.html", r.console.PublicURL)
	}
	fmt.Fprintf(r.w, "This is a Nexusd broker. Its MCP endpoint is %[1]s/mcp\nIts owner signs in at %[1]s/console\n",
		r.console.PublicURL)
	return nil
}

func showNotFound(r *request) error {
	if r.URL.Path == homePath+"/" {
		return r.redirect(homePath)
	}
	return errNoPage
}
