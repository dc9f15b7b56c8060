package console

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"fmt"
	"html/template"
	"io/fs"
	"net/http"
	"net/url"
	"path"
	"regexp"
	"strings"
	"sync"

	"golang.org/x/net/html"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/owner"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/transport/oauth"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/sdk/page"
)

// policy names the script by a nonce: 'self' would also trust a node's file, which is downloaded from this origin.
const policy = "default-src 'none'; script-src 'nonce-%s'; connect-src 'self'; style-src 'self'; img-src 'self' " +
	"data:; base-uri 'none'; frame-ancestors 'none'"

// commandHint is an error's last sentence, if that names a command whose work a page does too.
var commandHint = regexp.MustCompile(
	`\. [^."]*"nexusd (?:node|token|grant|approval|plugin (?:list|enable)|admin sign-ins)[^"]*"[^."]*\.$`)

// templates has each page, by its file's name, with the frame and the parts that pages share.
var templates = sync.OnceValue(func() map[string]*template.Template {
	shared := template.Must(template.New("frame.html").Funcs(page.Funcs()).Funcs(template.FuncMap{
		"shortestPassword": func() int { return owner.MinPassword },
		"legible":          approval.Legible, "join": strings.Join, "milliseconds": milliseconds,
		"segment": url.PathEscape, "static": staticURL, "clip": catalog.Clip,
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

// view is what a template sees.
type view struct {
	*request
	Data    any
	Problem *fault.Error
	Notice  string
	Nonce   string
	// Menu is nil on a page that stands alone.
	Menu *menu
}

func (v *request) show(name string, data any) error { return v.showAs(http.StatusOK, name, data) }

func (v *request) showAs(status int, name string, data any) error {
	shown := view{request: v, Data: data, Nonce: rand.Text()}
	rules := fmt.Sprintf(policy, shown.Nonce)
	if v.problem != nil {
		status, shown.Problem = web.Explain(v.w, v.Request, v.problem)
		reworded := *shown.Problem
		reworded.Message = commandHint.ReplaceAllString(reworded.Message, ".")
		shown.Problem = &reworded
	}
	if v.SignIn != nil && v.URL.Path != oauth.AuthorizePath {
		// Not on the way to an OAuth client, since Chromium holds a form's redirects to this too.
		shown.Menu, rules = v.console.menu(v.URL.Path), rules+"; form-action 'self'"
		if !v.isFragment() {
			shown.Notice, _ = v.console.notices.Get(v.SignIn.ID)
			v.console.notices.Remove(v.SignIn.ID)
		}
	}
	var whole bytes.Buffer
	if err := templates()[name].Execute(&whole, shown); err != nil {
		return err
	}
	v.w.Header().Set("Content-Security-Policy", rules)
	v.w.Header().Set("Content-Type", "text/html; charset=utf-8")
	v.w.WriteHeader(status)
	_ = web.Write(v.w, v.Request, v.protectForms(&whole)) // the browser has left
	return nil
}

// protectForms puts the sign-in's token into each form that posts to this broker, so that no page can forget it, and no
// plugin sees it.
func (v *request) protectForms(whole *bytes.Buffer) []byte {
	if v.SignIn == nil {
		return whole.Bytes()
	}
	protected := make([]byte, 0, whole.Len()+1024)
	for tokens := html.NewTokenizer(whole); ; {
		kind := tokens.Next()
		protected = append(protected, tokens.Raw()...)
		if kind == html.ErrorToken {
			return protected
		}
		if kind == html.StartTagToken && postsHere(tokens) {
			protected = fmt.Appendf(protected,
				`<input type="hidden" name=%q value=%q>`, owner.CSRFField, v.SignIn.CSRFToken)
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
