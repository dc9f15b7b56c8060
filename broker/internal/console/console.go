// Package console serves the owner's pages. It translates forms, and holds no rules.
package console

import (
	"bytes"
	"embed"
	"errors"
	"html/template"
	"io/fs"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/nexusd/nexusd/agentlink/fault"
	"github.com/nexusd/nexusd/broker/internal/fleet"
	"github.com/nexusd/nexusd/broker/internal/oauth"
	"github.com/nexusd/nexusd/broker/internal/owner"
	"github.com/nexusd/nexusd/broker/internal/pluginhost"
	"github.com/nexusd/nexusd/broker/internal/web"
)

const (
	homePath, signInPath, accountPath = "/console", "/console/sign-in", "/console/account"

	maxForm, formTimeout = 64 << 10, 15 * time.Second
	// policy has no form-action, with which Chromium would block the redirect to an OAuth client.
	policy = "default-src 'none'; style-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'"
)

//go:embed pages static
var files embed.FS

// Options are the parts that the pages reach.
type Options struct {
	Owner   *owner.Account
	OAuth   *oauth.Server
	Fleet   *fleet.Fleet
	Plugins *pluginhost.Host
}

// Console is the pages.
type Console struct {
	Options
	pages map[string]*template.Template
}

// New parses the pages.
func New(opts Options) *Console {
	c := &Console{opts, map[string]*template.Template{}}
	names, _ := fs.Glob(files, "pages/*.html") // the pattern is sound
	for _, name := range names {
		page := template.New("frame.html").Funcs(template.FuncMap{
			"when":             func(t time.Time) string { return t.UTC().Format("2 Jan 2006, 15:04 UTC") },
			"shortestPassword": func() int { return owner.ShortestPassword },
		})
		c.pages[strings.TrimPrefix(name, "pages/")] = template.Must(page.ParseFS(files, "pages/frame.html", name))
	}
	return c
}

// Register adds the pages.
func (c *Console) Register(mux *web.Mux) {
	static, _ := fs.Sub(files, "static") // the name is sound
	mux.Handle("GET /console/static/{file}", http.StripPrefix("/console/static", http.FileServerFS(static)).ServeHTTP)
	for pattern, serve := range map[string]func(*visit) error{
		"GET " + owner.SetUpPath: c.showSetUp, "POST " + owner.SetUpPath: c.setUp,
		"GET " + signInPath: c.showSignIn, "POST " + signInPath: c.signIn,
	} {
		mux.Handle(pattern, c.open(serve))
	}
	home := func(v *visit) error { return v.redirect(accountPath) }
	for pattern, serve := range map[string]func(*visit) error{
		"GET " + homePath: home, "GET " + homePath + "/{$}": home, "POST /console/sign-out": c.signOut,
		"GET " + oauth.AuthorizePath: c.showConsent, "POST " + oauth.AuthorizePath: c.consent,
		"GET " + accountPath:                         func(v *visit) error { return c.showAccount(v, nil) },
		"POST " + accountPath + "/password":          c.changePassword,
		"POST " + accountPath + "/sign-ins/{id}/end": c.endSignIn,
		"GET " + accountPath + "/second-factor":      c.showSecondFactor,
		"POST " + accountPath + "/second-factor":     c.enableSecondFactor,
		"POST " + accountPath + "/second-factor/off": c.disableSecondFactor,
	} {
		mux.Handle(pattern, c.open(c.signedIn(serve)))
	}
}

// visit is one request for a page.
type visit struct {
	*http.Request
	w       http.ResponseWriter
	console *Console
	// SignIn is nil on the pages that lead to one.
	SignIn *owner.SignIn
}

// open shows the error of serve as a page.
func (c *Console) open(serve func(*visit) error) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		for name, value := range map[string]string{
			"Content-Security-Policy": policy, "Cache-Control": "no-store", "X-Content-Type-Options": "nosniff",
			"Referrer-Policy": "same-origin", // with no-referrer a form's Origin is null
		} {
			w.Header().Set(name, value)
		}
		v := &visit{Request: r, w: w, console: c}
		err := v.readForm()
		if err == nil {
			err = serve(v)
		}
		if err != nil {
			_ = v.show("problem.html", nil, err) // it has no data that could fail it
		}
	}
}

func (v *visit) readForm() error {
	if v.Method != http.MethodPost {
		return nil
	}
	control := http.NewResponseController(v.w)
	_ = control.SetReadDeadline(time.Now().Add(formTimeout)) // ParseForm reports a dead connection
	defer control.SetReadDeadline(time.Time{})
	if v.Body = http.MaxBytesReader(v.w, v.Body, maxForm); v.ParseForm() != nil {
		return fault.New(fault.InvalidArgument, "The form did not arrive whole, or is over %d KiB.", maxForm>>10)
	}
	return owner.CheckOrigin(v.Request)
}

func (c *Console) signedIn(serve func(*visit) error) func(*visit) error {
	return func(v *visit) (err error) {
		switch v.SignIn, err = c.Owner.Recognise(v.Request); {
		case err == nil:
			return serve(v)
		case !errors.Is(err, owner.ErrSignedOut):
			return err
		case v.Method == http.MethodPost && v.URL.Path != oauth.AuthorizePath:
			return v.redirect(signInPath)
		}
		return v.redirect(signInPath + "?" + url.Values{"next": {v.URL.RequestURI()}}.Encode())
	}
}

func (v *visit) redirect(to string) error {
	v.w.Header().Set("Location", to)
	v.w.WriteHeader(http.StatusSeeOther)
	return nil
}

// show renders a page, with what went wrong above it.
func (v *visit) show(page string, data any, problem error) error {
	view := struct {
		*visit
		Data    any
		Problem *fault.Error
	}{visit: v, Data: data}
	status := http.StatusOK
	if problem != nil {
		status, view.Problem = web.Explain(v.w, v.Request, problem)
	}
	var html bytes.Buffer
	if err := v.console.pages[page].Execute(&html, view); err != nil {
		return err
	}
	v.w.Header().Set("Content-Type", "text/html; charset=utf-8")
	v.w.WriteHeader(status)
	_ = web.Write(v.w, v.Request, html.Bytes()) // the browser has left
	return nil
}
