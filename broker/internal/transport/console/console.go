// Package console serves the owner's pages, and frames those of plugins. It translates
// forms, and holds no rules: a change goes through the management API.
package console

import (
	"embed"
	"fmt"
	"net/http"
	"strings"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/owner"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/broker/internal/service/trend"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/broker/internal/transport/edge"
	"github.com/nexusd/nexusd/broker/internal/transport/oauth"
	"github.com/nexusd/nexusd/internal/fault"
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
	*api.API
	Credentials *authn.Registry
	Plugins     *pluginhost.Host
	Owner       *owner.Account
	Approvals   *approval.Queue
	Audit       *audit.Log
	PublicURL   string
	OAuth       *oauth.Server
	Edge        *edge.Edge
	Trend       *trend.Trend
	Version     string
	// Timeout is how long a page waits to read from a node.
	Timeout time.Duration
}

// Console is the pages.
type Console struct {
	Options
	management   web.Mux
	notices      *lru.Cache[string, string] // by sign-in, until its next page
	summaryCache summaryCache
}

// New returns the console.
func New(opts Options) *Console {
	notices, _ := lru.New[string, string](128) // fails only for a size below 1
	c := &Console{Options: opts, notices: notices, summaryCache: newSummaryCache()}
	opts.Register(&c.management, func(r *http.Request) (*authn.Principal, error) {
		return r.Context().Value(askerKey{}).(*authn.Principal), nil
	})
	return c
}

type serve func(*request) error

// actions take a page's forms, by their field "do". If one fails, the page shows why.
type actions map[string]serve

// Register adds the pages.
func (c *Console) Register(mux *web.Mux) {
	mux.Handle("GET "+staticPath+"{version}/{file}", serveStatic)
	for pattern, serve := range map[string]serve{
		"GET /{$}": c.showLanding, "GET " + owner.InvitationPath: c.acceptInvitation,
		"GET " + owner.SetUpPath: c.showSetUp, "POST " + owner.SetUpPath: c.setUp,
		"GET " + signInPath: c.showSignIn, "POST " + signInPath: c.signIn,
		"POST " + oauth.AuthorizePath: c.consent,
	} {
		mux.Handle(pattern, c.open(signedOut(serve)))
	}
	for pattern, serve := range map[string]serve{
		"GET " + homePath + "/": c.showNotFound, "POST /console/sign-out": c.signOut,
		"GET " + oauth.AuthorizePath: c.showConsent,
	} {
		mux.Handle(pattern, c.open(signedIn(serve)))
	}
	page := func(path string, show serve, forms actions) {
		mux.Handle("GET "+path, c.open(signedIn(show)))
		if forms != nil {
			mux.Handle("POST "+path, c.open(signedIn(func(v *request) error { return v.act(forms, show) })))
		}
	}
	approvals := actions{"allow": c.decide, "deny": c.decide}
	page(homePath, c.showOverview, approvals)
	page(activityPath, c.showActivity, approvals)
	page(activityPath+"/waiting", func(v *request) error { return v.show("waiting.html", nil) }, nil)
	page(toolsPath, c.showTools, nil)
	page(toolsPath+"/{tool}", c.showTool, actions{"call": c.callTool})
	c.registerNodePages(page)
	page(accountPath, c.showAccount,
		actions{"password": c.changePassword, "end": c.endSignIn, "second-factor-off": c.disableSecondFactor})
	page(accountPath+"/second-factor", c.showSecondFactor, actions{"enable": c.enableSecondFactor})
	page(accessPath, c.showAccess, actions{"revoke": c.revoke})
	page(accessPath+"/token", c.showTokenForm, actions{"create": c.createToken})
	page(accessPath+"/edit/{id}", c.showCredential, actions{"save": c.editCredential})
	page(nodesPath, c.showNodes, nil)
	page(nodesPath+"/{node}", c.showNode,
		actions{"save": c.saveNode, "enable": c.switchNode, "disable": c.switchNode, "remove": c.removeNode})
	page(pairPath, c.showPairing, actions{"create": c.createPairing})
	page(pairPath+"/arrivals", c.showNewNodes, nil)
	page(pluginsPath, c.showPlugins, nil)
	page(pluginsPath+"/{plugin}", c.showPlugin, actions{
		"restart": c.controlPlugin, "enable": c.controlPlugin, "disable": c.controlPlugin, "remove": c.removePlugin,
		saveSettings: func(v *request) error { return c.saveSettings(v, v.PathValue("plugin")) },
	})
}

// showLanding leaves it to the script where to go, since only a browser sees the part of a link after "#".
func (c *Console) showLanding(v *request) error {
	if strings.Contains(v.Header.Get("Accept"), "text/html") {
		return v.show("landing.html", c.PublicURL)
	}
	fmt.Fprintf(v.w,
		"This is a Nexusd broker. Its MCP endpoint is %[1]s/mcp\nIts owner signs in at %[1]s/console\n", c.PublicURL)
	return nil
}

func (c *Console) showNotFound(v *request) error {
	if v.URL.Path == homePath+"/" {
		return v.redirect(homePath)
	}
	return fault.New(fault.NotFound, "The console has no such page.")
}
