// Package console serves the users' pages, and frames those of plugins. It holds no rules: it translates pages and
// forms into operations of package admin, which also decides what each user is shown.
package console

import (
	"bytes"
	"embed"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/sync/singleflight"

	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/transport/edge"
	"github.com/nexusd/nexusd/broker/internal/transport/oauth"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/sdk/page"
)

const (
	homePath     = "/console"
	signInPath   = homePath + "/sign-in"
	accountPath  = homePath + "/account"
	accessPath   = homePath + "/access"
	activityPath = homePath + "/activity"
	toolsPath    = homePath + "/tools"
	changesPath  = homePath + "/tool-changes"
	previewPath  = homePath + "/tool-preview"
	nodesPath    = homePath + "/nodes"
	pairPath     = homePath + "/pair"
	pluginsPath  = homePath + "/plugins"
	brokersPath  = homePath + "/brokers"
)

//go:embed pages static
var files embed.FS

// Options are the parts that the pages reach.
type Options struct {
	Admin *admin.Service
	// Users signs browsers in, and keeps their cookies.
	Users              *user.Accounts
	OAuth              *oauth.Server
	Edge               *edge.Edge
	Limits             web.BodyLimits
	Version, PublicURL string
	// Timeout is how long a page waits to read from a node or a plugin.
	Timeout time.Duration
	// Cluster is nil for a single broker.
	Cluster *cluster.Cluster
}

// Console is the pages.
type Console struct {
	Options
	began       time.Time
	notices     *lru.Cache[string, string] // by sign-in, until its next page
	summaries   *lru.Cache[summaryKey, *summary]
	summarizing singleflight.Group
}

// New returns the console.
func New(opts Options) *Console {
	c := &Console{Options: opts, began: time.Now()}
	c.notices, _ = lru.New[string, string](128) // fails only for a size below 1
	c.summaries, _ = lru.New[summaryKey, *summary](512)
	askNotice.Handle(c.Cluster, c.takeOwnNotice)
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
		for action := range forms {
			mux.Actions = append(mux.Actions, "POST "+path+" do="+action)
		}
	}
	public("GET /{$}", showLanding)
	public("GET "+user.EntryPath, acceptInvitation)
	public("GET "+user.SetUpPath, showSetUp)
	public("POST "+user.SetUpPath, setUp)
	public("GET "+signInPath, showSignIn)
	public("POST "+signInPath, signIn)
	registerSSOPages(public, private)
	public("POST "+oauth.AuthorizePath, consent)
	private("GET "+oauth.AuthorizePath, showConsent)
	private("POST "+homePath+"/sign-out", signOut)
	private("GET "+homePath+"/", showNotFound)

	approvals := actions{"allow": decide, "deny": decide, "allow-tool": allowTool, "end-allowance": revokeAllowance}
	page(homePath, showOverview, approvals)
	activity := maps.Clone(approvals)
	activity["cancel"] = cancelJob
	page(activityPath, showActivity, activity)
	page(activityPath+"/waiting", func(r *request) error { return r.show("waiting.html", nil) }, nil)
	page(toolsPath, showTools, nil)
	page(toolsPath+"/{tool}", showTool, actions{
		"call": callTool, "save": saveTool,
		"hide": switchTool, "unhide": switchTool, "feature": switchTool, "unfeature": switchTool,
	})
	page(changesPath, showToolChanges, actions{"accept": acceptToolChanges})
	page(previewPath, showToolPreview, nil)
	registerNodePages(page)
	registerPeoplePages(page)
	page(accountPath, showAccount, actions{
		"password": changePassword, "end": endSignIn, "second-factor-off": disableSecondFactor,
		"sso-link": linkProvider, "sso-unlink": unlinkProvider,
	})
	page(accountPath+"/second-factor", showSecondFactor, actions{"enable": enableSecondFactor})
	page(user.LoginPath, showLogin, actions{"allow": allowLogin, "deny": denyLogin})
	page(accessPath, showAccess, actions{"revoke": revoke})
	page(accessPath+"/token", needs(toAct, showTokenForm), actions{"create": createToken})
	page(accessPath+"/edit/{id}", showCredential, actions{"save": editCredential})
	page(nodesPath, showNodes, nil)
	page(nodesPath+"/{node}", showNode, actions{
		"save": saveNode, "enable": switchNode, "disable": switchNode, "remove": removeNode,
		"share": shareNode, "unshare": shareNode,
	})
	page(pairPath, needs(toAct, showPairing), actions{"create": createPairing})
	page(pairPath+"/arrivals", needs(toAct, showNewNodes), nil)
	page(brokersPath, showBrokers, nil)
	page(pluginsPath, showPlugins, actions{"edit-guard": editGuard, "move-guard": moveGuardUp})
	page(pluginsPath+"/{plugin}", showPlugin, actions{
		"restart": controlPlugin, "enable": controlPlugin, "disable": controlPlugin, "remove": removePlugin,
		testAction:     func(r *request) error { return r.testSettings(r.PathValue("plugin")) },
		settingsAction: func(r *request) error { return r.saveSettings(r.PathValue("plugin")) },
	})
}

// showLanding leaves it to the script where to go, since only a browser sees the part of a link after "#".
func showLanding(r *request) error {
	if strings.Contains(r.Header.Get("Accept"), "text/html") {
		return r.show("landing.html", r.console.PublicURL)
	}
	fmt.Fprintf(r.w, "This is a Nexusd broker. Its MCP endpoint is %[1]s/mcp\nSign in at %[1]s/console\n",
		r.console.PublicURL)
	return nil
}

func showNotFound(r *request) error {
	if r.URL.Path == homePath+"/" {
		return r.redirect(homePath)
	}
	return errNoPage
}

const (
	maxAnonymousForm = 64 << 10
	formTimeout      = time.Minute
	// fragmentHeader marks the script's requests, of whose pages it shows only a fragment.
	fragmentHeader = "X-Console-Part"
	// leaving is its value if the script then goes to the page that a form leads to.
	leaving = "leaving"
)

// request is one request for a page.
type request struct {
	*http.Request
	w       http.ResponseWriter
	console *Console
	// SignIn and admin are nil on the pages that lead to a sign-in.
	SignIn *user.SignIn
	admin  *admin.Session
	// problem is shown above the page, from where the script moves it into a refused form.
	problem error
	// version is set by unchanged.
	version string
	// bodyMemory is reserved by admit.
	bodyMemory memory.Reservation
}

// handle shows the error of serve as a page.
func (c *Console) handle(serve handler) http.HandlerFunc {
	return func(w http.ResponseWriter, httpRequest *http.Request) {
		w.Header().Set("Cache-Control", "no-store")
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.Header().Set("Referrer-Policy", "same-origin") // with no-referrer a form's Origin is null
		r := &request{Request: httpRequest, w: w, console: c}
		defer r.bodyMemory.Release()
		if err := serve(r); err != nil {
			_ = r.withProblem(err).show("problem.html", nil) // it has no data that could fail it
		}
	}
}

func (r *request) withProblem(problem error) *request {
	r.problem = problem
	return r
}

func (r *request) readForm(limit int64) error {
	if r.Method == http.MethodGet || r.Method == http.MethodHead {
		return nil
	}
	control := http.NewResponseController(r.w)
	_ = control.SetReadDeadline(time.Now().Add(formTimeout)) // ParseForm reports a dead connection
	defer control.SetReadDeadline(time.Time{})
	r.Body = http.MaxBytesReader(r.w, r.Body, limit)
	if r.ParseForm() != nil {
		return fault.New(fault.InvalidArgument,
			"The form did not arrive whole, or is over %s.", humanize.IBytes(uint64(limit)))
	}
	return user.CheckOrigin(r.Request)
}

func anonymous(serve handler) handler {
	return func(r *request) error {
		if err := r.readForm(maxAnonymousForm); err != nil {
			return err
		}
		return serve(r)
	}
}

func signedIn(serve handler) handler {
	return func(r *request) error {
		// Checked first too, so that no anonymous form is read.
		if _, err := r.console.Users.Authenticate(r.Request); errors.Is(err, user.ErrSignedOut) {
			return r.sendToSignIn()
		}
		if err := r.readForm(r.console.Limits.Bytes); err != nil {
			return err
		}
		if err := r.authenticate(r.Request); err != nil {
			return err
		}
		return serve(r)
	}
}

// authenticate sets SignIn and admin from the cookies of from.
func (r *request) authenticate(from *http.Request) error {
	signIn, err := r.console.Users.Authenticate(from)
	if err != nil {
		return err
	}
	if r.admin, err = r.console.Admin.As(signIn.Principal); err != nil {
		return err
	}
	r.SignIn = signIn
	return nil
}

// admit treats what a form has yielded as the JSON of a request to /v1. The same limits apply, and the round trip
// through JSON replaces invalid UTF-8. body is a pointer.
func (r *request) admit(body any) error {
	encoded := mcp.Encode(body)
	asRequest := &http.Request{Body: io.NopCloser(bytes.NewReader(encoded)), ContentLength: int64(len(encoded))}
	admitted, err := r.console.Limits.Read(r.w, asRequest, r.SignIn.Share(), &r.bodyMemory)
	if err != nil {
		return err
	}
	return json.Unmarshal(admitted, body)
}

func (r *request) sendToSignIn() error {
	if r.Method == http.MethodPost && r.URL.Path != oauth.AuthorizePath {
		return r.redirect(signInPath)
	}
	return r.redirect(signInPath + "?" + url.Values{"next": {r.URL.RequestURI()}}.Encode())
}

func (r *request) submit(forms actions, show handler) error {
	action := forms[r.PostFormValue("do")]
	if action == nil {
		return errBadForm
	}
	if err := action(r); err != nil {
		return show(r.withProblem(err))
	}
	return nil
}

var (
	errBadForm = fault.New(fault.InvalidArgument, "The form is damaged. Load the page again.")
	errNoPage  = fault.New(fault.NotFound, "The console has no such page.")
)

// Checked reports whether the form that was sent had this value.
func (r *request) Checked(name, value string) bool { return slices.Contains(r.PostForm[name], value) }

// Submitted is what a refused form had in a field, or else stored.
func (r *request) Submitted(name, stored string) string {
	if r.PostForm.Has(name) {
		return r.PostForm.Get(name)
	}
	return stored
}

// Was is what a field held when its form was opened, which the form carries along as "was.NAME". A save
// compares with that and not with stored, so that it undoes nothing that was changed elsewhere meanwhile.
func (r *request) Was(name, stored string) string {
	return plainLines(r.Submitted("was."+name, stored))
}

// Query is a parameter of the query.
func (r *request) Query(name string) string { return r.URL.Query().Get(name) }

func (r *request) isFragment() bool { return r.Header.Get(fragmentHeader) != "" }

func (r *request) redirect(to string) error {
	r.w.Header().Set("Location", to)
	r.w.WriteHeader(http.StatusSeeOther)
	return nil
}

// finish redirects after a form, unless err is set. The next page shows the notice.
func (r *request) finish(err error, to, notice string) error {
	if err != nil {
		return err
	}
	if !r.isFragment() || r.Header.Get(fragmentHeader) == leaving {
		r.leaveNotice(notice)
	}
	return r.redirect(to)
}

// reload is finish for a form that stays on its page.
func (r *request) reload(err error, notice string) error {
	return r.finish(err, r.URL.RequestURI(), notice)
}

// with is this page's address, with one parameter set.
func (r *request) with(name, value string) string {
	query := r.URL.Query()
	query.Set(name, value)
	return r.URL.Path + "?" + query.Encode()
}

// WaitURL is the address at which this page waits for its node or plugin, for a browser without the script.
func (r *request) WaitURL() string { return r.with("wait", "yes") }

// search is the query's "q", in lower case.
func (r *request) search() string { return strings.ToLower(strings.TrimSpace(r.Query("q"))) }

// paginate returns the page of items that the request asks for, with its pager.
func paginate[T any](r *request, items []T, perPage int) ([]T, page.Pager) {
	pager := page.Paginate(r.Request, len(items), perPage)
	return items[pager.Start:pager.End], pager
}
