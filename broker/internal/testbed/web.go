package testbed

import (
	"net/http"
	"net/http/cookiejar"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// OwnerPassword is the password of the owner's account.
const OwnerPassword = "planted-password"

// WebClient uses the console without a browser: it keeps cookies, and submits forms.
type WebClient struct {
	Client
	CSRF string
}

// NewWebClient returns a client that is not signed in.
func (c Client) NewWebClient() *WebClient {
	withJar := *c.HTTP
	withJar.Jar = must.Get(cookiejar.New(nil))
	c.HTTP = &withJar
	c.Token = ""
	return &WebClient{Client: c}
}

// Form builds form values from names and values in turn. Form builds form values from names and values in turn.
func Form(fields ...string) url.Values {
	values := url.Values{}
	for i := 0; i < len(fields); i += 2 {
		values.Add(fields[i], fields[i+1])
	}
	return values
}

// PostForm posts a form as it is, without a CSRF token.
func (c Client) PostForm(target string, values url.Values, headers ...string) Response {
	return c.Do(http.MethodPost, target, values.Encode(),
		append(headers, "Content-Type", "application/x-www-form-urlencoded")...)
}

// Submit posts a form with the CSRF token. The fields are names and values in turn.
func (web *WebClient) Submit(target string, fields ...string) Response {
	resp := web.PostForm(target, Form(append(fields, "csrf_token", web.CSRF)...))
	signsIn := func(cookie string) bool { return !strings.HasPrefix(cookie, "nexusd_notice=") }
	if slices.ContainsFunc(resp.Header.Values("Set-Cookie"), signsIn) {
		token := regexp.MustCompile(`name="csrf_token" value="(\w+)"`).
			FindStringSubmatch(web.Get("/console/account").Body)
		if token != nil {
			web.CSRF = token[1]
		}
	}
	return resp
}

// SignIn submits the sign-in form, with more fields if there are any.
func (web *WebClient) SignIn(password string, more ...string) Response {
	return web.SignInAs("admin", password, more...)
}

// Cookies returns the Cookie header that the client sends.
func (web *WebClient) Cookies() (header string) {
	for _, cookie := range web.HTTP.Jar.Cookies(must.Get(url.Parse(web.URL))) {
		header += cookie.String() + "; "
	}
	return header
}

// SignInOwner sets the account up, and signs in.
func (b *Broker) SignInOwner() *WebClient {
	b.T.Helper()
	b.Manage(http.MethodPut, "/v1/owner", user.Reset{Password: OwnerPassword}, nil)
	web := b.NewWebClient()
	check.Equal(b.T, "sign-in", web.SignIn(OwnerPassword).Status, http.StatusSeeOther)
	return web
}

// Follow gets the page that an answer redirects to.
func (web *WebClient) Follow(resp Response) string {
	web.T.Helper()
	check.Equal(web.T, "a redirect, not "+resp.Body, resp.Status, http.StatusSeeOther)
	return web.Get(resp.Header.Get("Location")).Body
}

// InitOwner creates the owner's account, with OwnerPassword.
func (m *Machine) InitOwner() {
	m.T.Helper()
	m.Sh("echo " + OwnerPassword + " | nexusd admin init --password-stdin")
}

// SignInOwner creates the owner's account, and signs in.
func (d *Daemon) SignInOwner() *WebClient {
	d.T.Helper()
	d.InitOwner()
	web := d.NewWebClient()
	check.Equal(d.T, "sign-in", web.SignIn(OwnerPassword).Status, http.StatusSeeOther)
	return web
}
