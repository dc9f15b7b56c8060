package e2e

import (
	"crypto/sha256"
	"encoding/base64"
	"maps"
	"net/http"
	"net/http/cookiejar"
	"net/url"
	"regexp"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/owner"
)

const (
	ownerPassword = "planted-password"
	redirectURI   = "https://client.example/callback"
	verifier      = "a-verifier-of-the-length-that-pkce-asks-for-at-least"
)

// visitor is a browser without a screen: it keeps cookies, and sends forms.
type visitor struct {
	client
	csrf string
}

func (c client) newVisitor() *visitor {
	withJar := *c.http
	withJar.Jar = value(cookiejar.New(nil))
	c.http, c.token = &withJar, ""
	return &visitor{client: c}
}

// form takes names and values in turn.
func form(fields ...string) url.Values {
	values := url.Values{}
	for i := 0; i < len(fields); i += 2 {
		values.Add(fields[i], fields[i+1])
	}
	return values
}

func (c client) postForm(target string, values url.Values, headers ...string) response {
	return c.do(http.MethodPost, target, values.Encode(),
		append(headers, "Content-Type", "application/x-www-form-urlencoded")...)
}

func (v *visitor) submit(target string, fields ...string) response {
	resp := v.postForm(target, form(append(fields, "csrf_token", v.csrf)...))
	if resp.header.Get("Set-Cookie") != "" {
		if token := regexp.MustCompile(`name="csrf_token" value="(\w+)"`).FindStringSubmatch(v.get("/console/account").body); token != nil {
			v.csrf = token[1]
		}
	}
	return resp
}

func (v *visitor) signIn(password string, more ...string) response {
	return v.submit("/console/sign-in", append(more, "user", "admin", "password", password)...)
}

func (v *visitor) signedIn() bool { return v.get("/console/account").status == http.StatusOK }

func (v *visitor) cookies() (header string) {
	for _, cookie := range v.http.Jar.Cookies(value(url.Parse(v.url))) {
		header += cookie.String() + "; "
	}
	return header
}

// newOwner sets the account up, and signs in.
func (w *world) newOwner() *visitor {
	w.t.Helper()
	w.manage(http.MethodPut, "/v1/owner", owner.Reset{Password: ownerPassword}, nil)
	v := w.newVisitor()
	equal(w.t, "sign-in", v.signIn(ownerPassword).status, http.StatusSeeOther)
	return v
}

// app is an OAuth client.
type app struct {
	client
	ID     string `json:"client_id"`
	Secret string `json:"client_secret"`
}

func (c client) register(metadata string) app {
	c.t.Helper()
	resp := c.as("").do(http.MethodPost, "/oauth/register", metadata)
	equal(c.t, "registration: "+resp.body, resp.status, http.StatusCreated)
	a := decode[app](resp.body)
	a.client = c.as("")
	return a
}

func (c client) newApp(name string) app {
	return c.register(encode(map[string]any{"client_name": name, "redirect_uris": []string{redirectURI}}))
}

// request is the path of the consent page. changes replace its parameters.
func (a app) request(changes ...string) string {
	challenge := sha256.Sum256([]byte(verifier))
	query := form("client_id", a.ID, "redirect_uri", redirectURI, "response_type", "code", "state", "a b&c",
		"code_challenge", base64.RawURLEncoding.EncodeToString(challenge[:]), "code_challenge_method", "S256")
	maps.Copy(query, form(changes...))
	return "/oauth/authorize?" + query.Encode()
}

// answer is what a redirect tells the client.
func (r response) answer() url.Values { return value(url.Parse(r.header.Get("Location"))).Query() }

// allow returns a code: for everything, unless choices say otherwise.
func (v *visitor) allow(request string, choices ...string) string {
	v.t.Helper()
	resp := v.submit(request, append(choices, "decision", "allow", "level", "full", "reach", "all")...)
	equal(v.t, "a code in "+resp.header.Get("Location")+resp.body, strings.HasPrefix(resp.answer().Get("code"), "nxo_"),
		true)
	return resp.answer().Get("code")
}

type tokens struct {
	Access    string `json:"access_token"`
	Refresh   string `json:"refresh_token"`
	ExpiresIn int    `json:"expires_in"`
	Error     string
}

func (a app) askFor(standard url.Values, changes []string) tokens {
	standard.Set("client_id", a.ID)
	maps.Copy(standard, form(changes...))
	return decode[tokens](a.postForm("/oauth/token", standard).body)
}

func (a app) exchange(code string, changes ...string) tokens {
	return a.askFor(form("grant_type", "authorization_code", "code", code, "redirect_uri", redirectURI, "code_verifier",
		verifier), changes)
}

func (a app) refresh(token string, changes ...string) tokens {
	return a.askFor(form("grant_type", "refresh_token", "refresh_token", token), changes)
}

func (v *visitor) grant(a app, choices ...string) tokens {
	v.t.Helper()
	granted := a.exchange(v.allow(a.request(), choices...))
	equal(v.t, "the exchange's error", granted.Error, "")
	return granted
}

func (c client) opens(token string) bool {
	return c.as(token).post(rpc("1", "tools/list", "{}")).status == http.StatusOK
}
