package console

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"html/template"
	"io/fs"
	"net/http"
	"net/url"
	"path"
	"strings"
	"sync"

	"golang.org/x/net/html"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/transport/oauth"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/lazyregexp"
	"github.com/nexusd/nexusd/sdk/page"
)

// contentPolicy names the script by a nonce: 'self' would also trust a node's file, downloaded from this origin.
const contentPolicy = "default-src 'none'; script-src 'nonce-%s'; connect-src 'self'; style-src 'self'; " +
	"img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'"

// commandHint is an error's last sentence, if that names a command whose work a page does too.
var commandHint = lazyregexp.New(
	`\. [^."]*"nexusd (?:user|node|tool|token|grant|approval|job|mcp list|plugin (?:list|enable)|admin sign-ins)` +
		`[^"]*"[^."]*\.$`)

// templates has each page, by its file's name, with the frame and the parts that pages share.
var templates = sync.OnceValue(func() map[string]*template.Template {
	shared := template.Must(template.New("frame.html").Funcs(page.Funcs()).Funcs(template.FuncMap{
		"shortestPassword": func() int { return user.MinPassword },
		"legible":          approval.Legible, "join": strings.Join, "milliseconds": milliseconds,
		"segment": url.PathEscape, "static": staticURL, "clip": catalog.Clip, "browserOf": browserOf,
		"role": describeRole,
	}).ParseFS(files, "pages/parts/*.html"))
	pages := map[string]*template.Template{}
	names, _ := fs.Glob(files, "pages/*.html") // the pattern is sound
	for _, name := range names {
		pages[path.Base(name)] = template.Must(template.Must(shared.Clone()).ParseFS(files, name))
	}
	return pages
})

func milliseconds(ms float64) string {
	switch {
	case ms >= 1000:
		return fmt.Sprintf("%.1f s", ms/1000)
	case ms >= 10:
		return fmt.Sprintf("%.0f ms", ms)
	}
	return fmt.Sprintf("%.1f ms", ms)
}

func dataURL(mediaType string, content []byte) template.URL {
	encoded := base64.StdEncoding.EncodeToString(content)
	return template.URL("data:" + mediaType + ";base64," + encoded) //nolint:gosec // the type is ours
}

// view is what a template sees.
type view struct {
	*request
	Data          any
	Problem       template.HTML
	Notice, Nonce string
	// Follows has the script keep the whole page up to date. Version may be empty.
	Follows bool
	Version string
	// Menu is nil on a page that stands alone.
	Menu *menu
}

func (r *request) show(name string, data any) error { return r.showAs(http.StatusOK, name, data) }

func (r *request) showAs(status int, name string, data any) error {
	r.bodyMemory.Release() // a browser may be slow to read the page
	shown := view{request: r, Data: data, Nonce: rand.Text()}
	policy := fmt.Sprintf(contentPolicy, shown.Nonce)
	if r.problem != nil {
		var problem *fault.Error
		status, problem = web.Explain(r.w, r.Request, r.problem)
		shown.Problem = page.Problem(commandHint.ReplaceAllString(problem.Message, "."), page.FieldOf(r.problem))
	}
	if r.SignIn != nil && r.URL.Path != oauth.AuthorizePath {
		// Not on the way to an OAuth client, since Chromium applies form-action to redirects too.
		policy += "; form-action 'self'"
		shown.Menu = r.menu(r.URL.Path)
		shown.Menu.Waiting = r.countWaiting()
		shown.Follows, shown.Version = r.follows(status), r.version
		if !r.isFragment() {
			shown.Notice = r.takeNotice()
		}
	}
	var body bytes.Buffer
	if err := templates()[name].Execute(&body, shown); err != nil {
		return err
	}
	r.w.Header().Set("Content-Security-Policy", policy)
	r.w.Header().Set("Content-Type", "text/html; charset=utf-8")
	r.w.WriteHeader(status)
	_ = web.Write(r.w, r.Request, r.protectForms(&body)) // the browser has left
	return nil
}

// protectForms puts the sign-in's token into each form that posts to this broker, so that no page can forget it, and no
// plugin sees it.
func (r *request) protectForms(body *bytes.Buffer) []byte {
	if r.SignIn == nil {
		return body.Bytes()
	}
	protected := make([]byte, 0, body.Len()+1024)
	for tokens := html.NewTokenizer(body); ; {
		kind := tokens.Next()
		protected = append(protected, tokens.Raw()...)
		if kind == html.ErrorToken {
			return protected
		}
		if kind == html.StartTagToken && postsHere(tokens) {
			protected = fmt.Appendf(protected,
				`<input type="hidden" name=%q value=%q>`, user.CSRFField, r.SignIn.CSRFToken)
		}
	}
}

func postsHere(tag *html.Tokenizer) bool {
	name, more := tag.TagName()
	attributes := map[string]string{}
	for more && string(name) == "form" {
		var key, value []byte
		key, value, more = tag.TagAttr()
		attributes[string(key)] = string(value)
	}
	action, err := url.Parse(cmp.Or(attributes["action"], "."))
	return strings.EqualFold(attributes["method"], http.MethodPost) && err == nil && action.Scheme == "" &&
		action.Host == ""
}

const staticPath = homePath + "/static/"

// staticVersion is in each file's address, so that a browser can keep the files until one changes.
var staticVersion = sync.OnceValue(func() string {
	digest := sha256.New()
	names, _ := fs.Glob(files, "static/*") // the pattern is sound
	for _, name := range names {
		content, _ := files.ReadFile(name) // it was just listed
		digest.Write(content)
	}
	return fmt.Sprintf("%.6x", digest.Sum(nil))
})

func staticURL(file string) string { return staticPath + staticVersion() + "/" + file }

func serveStatic(w http.ResponseWriter, r *http.Request) {
	if r.PathValue("version") == staticVersion() {
		w.Header().Set("Cache-Control", "max-age=31536000, immutable")
	}
	static, _ := fs.Sub(files, "static") // the name is sound
	http.StripPrefix(staticPath+r.PathValue("version"), http.FileServerFS(static)).ServeHTTP(w, r)
}
