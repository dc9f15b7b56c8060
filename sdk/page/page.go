// Package page helps to write the handlers of Plugin.AddPage. A handler answers with a
// fragment of HTML, and the console puts its frame, stylesheet and script around it.
// docs/reference/pages.md lists the classes and attributes that those offer.
package page

import (
	"bytes"
	"fmt"
	"html/template"
	"io/fs"
	"net/http"
	"net/url"
	"reflect"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/nexusd/nexusd/internal/lazyregexp"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// Handler serves a page. The console shows an error instead of the page.
type Handler func(http.ResponseWriter, *http.Request) error

func (h Handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if err := h(w, r); err != nil {
		sdk.WriteError(w, err)
	}
}

// Routes returns one handler for several, by their http.ServeMux patterns.
func Routes(handlers map[string]Handler) http.Handler {
	mux := http.NewServeMux()
	for pattern, handler := range handlers {
		mux.Handle(pattern, handler)
	}
	return mux
}

// View renders a page that has forms. problem is why a form was refused, or nil.
type View func(w http.ResponseWriter, r *http.Request, problem error) error

// Show is the page's Handler for GET.
func (v View) Show(w http.ResponseWriter, r *http.Request) error { return v(w, r, nil) }

// Submit returns the page's Handler for POST. If action fails, the page is rendered again with that problem.
func (v View) Submit(action Handler) Handler {
	return func(w http.ResponseWriter, r *http.Request) error {
		if err := action(w, r); err != nil {
			return v(w, r, err)
		}
		return nil
	}
}

// Templates are a plugin's fragments, by their files' names.
type Templates struct {
	// parsed is never executed, so that it can be cloned for each viewer.
	parsed   *template.Template
	byViewer *sync.Map
	viewer   viewer
}

// viewer is all that a template can ask about who sees it.
type viewer struct {
	readOnly, member, severalUsers bool
	// loneUser is the name of the broker's only user.
	loneUser string
}

func (v viewer) funcs() template.FuncMap {
	return template.FuncMap{
		"mayWrite":     func() bool { return !v.readOnly },
		"isAdmin":      func() bool { return !v.member },
		"severalUsers": func() bool { return v.severalUsers },
		// The name on a record says nothing new only if it is the lone user's. It may be that of a removed one.
		"showsUser": func(name string) bool { return name != "" && name != v.loneUser },
	}
}

// Parse reads the templates that match pattern, which may use Funcs and own. A mistake in one panics.
func Parse(files fs.FS, pattern string, own template.FuncMap) Templates {
	parsed := template.Must(template.New("").Funcs(Funcs()).Funcs(viewer{}.funcs()).Funcs(own).ParseFS(files, pattern))
	return Templates{parsed: parsed, byViewer: &sync.Map{}}
}

// For returns the templates as the request's caller sees them: the functions mayWrite, isAdmin, severalUsers and
// showsUser answer for them. Without For, they answer for the admin of a broker that has no other user.
func (t Templates) For(r *http.Request) Templates {
	caller := sdk.CallerOf(r.Context())
	users, _ := sdk.Users(r.Context()) // it fails only once the request has ended
	t.viewer = viewer{readOnly: caller.ReadOnly, member: caller.Kind != sdk.OwnerCaller, severalUsers: len(users) > 1}
	if len(users) == 1 {
		t.viewer.loneUser = users[0].Name
	}
	return t
}

func (t Templates) set() *template.Template {
	set, known := t.byViewer.Load(t.viewer)
	if !known {
		set, _ = t.byViewer.LoadOrStore(t.viewer, template.Must(t.parsed.Clone()).Funcs(t.viewer.funcs()))
	}
	return set.(*template.Template)
}

// Show answers with a template.
func (t Templates) Show(w http.ResponseWriter, name string, data any) error {
	return t.ShowProblem(w, name, data, nil)
}

// ShowProblem is Show with what went wrong, which the console puts into the form that was sent.
func (t Templates) ShowProblem(w http.ResponseWriter, name string, data any, problem error) error {
	var html bytes.Buffer
	status := http.StatusOK
	if problem != nil {
		status = sdk.Status(problem)
		html.WriteString(string(Problem(sdk.Message(problem), FieldOf(problem))) + "\n")
	}
	if err := t.set().ExecuteTemplate(&html, name, data); err != nil {
		return err
	}
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.WriteHeader(status)
	_, _ = w.Write(html.Bytes()) // the browser has left
	return nil
}

// Done answers a form by sending the browser to a page, which shows notice once, unless that is empty.
func Done(w http.ResponseWriter, to, notice string) error {
	w.Header().Set(protocol.NoticeHeader, url.QueryEscape(notice))
	w.Header().Set("Location", to)
	w.WriteHeader(http.StatusSeeOther)
	return nil
}

// Text returns a form's field as it was typed: a browser sends each line break as CRLF.
func Text(r *http.Request, name string) string {
	return strings.ReplaceAll(r.PostFormValue(name), "\r\n", "\n")
}

var blankEdges = lazyregexp.New(`\A\s*\n|\n\s*\z`)

// Secret is Text for a masked field, without the blank lines that come along unseen when a value is pasted.
func Secret(r *http.Request, name string) string {
	return blankEdges.ReplaceAllString(strings.TrimPrefix(Text(r, name), "\ufeff"), "")
}

// Pager is the part of a long list that the query's "page" asks for.
type Pager struct {
	// Start and End bound that part, as in list[Start:End].
	Start, End, Total int

	number  int
	request *http.Request
}

// Paginate finds the part of total items. A page past the end is the last.
func Paginate(r *http.Request, total, perPage int) Pager {
	number, _ := strconv.Atoi(r.URL.Query().Get("page")) // anything else is the first
	number = max(min(number, (total+perPage-1)/perPage), 1)
	return Pager{(number - 1) * perPage, min(number*perPage, total), total, number, r}
}

// Links lead to the neighbouring pages, if there are any.
func (p Pager) Links() template.HTML {
	if p.End-p.Start == p.Total {
		return ""
	}
	step := func(exists bool, by int, label string) template.HTML {
		if !exists {
			return ""
		}
		query := p.request.URL.Query()
		query.Set("page", strconv.Itoa(p.number+by))
		return trusted(`<a class="button quiet small" href="?%s">%s</a>`, query.Encode(), label)
	}
	return trusted(`<p class="pager"><span>%s–%s of %s</span>`, count(p.Start+1), count(p.End), count(p.Total)) +
		step(p.Start > 0, -1, "Previous") + step(p.End < p.Total, 1, "Next") + "</p>"
}

// Funcs are the functions that the console's own templates have, and those of Parse.
func Funcs() template.FuncMap {
	return template.FuncMap{"when": when, "ago": ago, "count": count, "size": size, "link": Link, "copy": copyable}
}

func trusted(format string, texts ...string) template.HTML {
	escaped := make([]any, len(texts))
	for i, text := range texts {
		escaped[i] = template.HTMLEscapeString(text)
	}
	return template.HTML(fmt.Sprintf(format, escaped...)) //nolint:gosec // each text is escaped
}

// when is a time, which the browser shows in its own zone.
func when(t time.Time) template.HTML {
	return trusted(`<time datetime="%s" data-local>%s</time>`, t.UTC().Format(time.RFC3339),
		t.UTC().Format("2 Jan 2006, 15:04 UTC"))
}

func ago(t time.Time) template.HTML {
	words := humanize.Time(t)
	switch since := time.Since(t); {
	case t.IsZero():
		return "never"
	case since > -time.Second && since < time.Minute:
		words = "just now"
	}
	return trusted(`<time datetime="%s">%s</time>`, t.UTC().Format(time.RFC3339), words)
}

func integer(number any) int64 {
	return reflect.ValueOf(number).Convert(reflect.TypeFor[int64]()).Int()
}

// count writes a number, and after it a regular noun if there is one: "1 node", "5,000 nodes".
func count(number any, noun ...string) string {
	n := integer(number)
	words := strings.Join(append([]string{humanize.Comma(n)}, noun...), " ")
	if n != 1 && len(noun) > 0 {
		words += "s"
	}
	return words
}

func size(bytes any) string { return humanize.IBytes(uint64(max(integer(bytes), 0))) }

// Link returns path with a query of alternating names and values. An empty value is left out.
func Link(path string, query ...any) string {
	values := url.Values{}
	for i := 0; i+1 < len(query); i += 2 {
		if value := fmt.Sprint(query[i+1]); value != "" {
			values.Add(fmt.Sprint(query[i]), value)
		}
	}
	return strings.TrimSuffix(path+"?"+values.Encode(), "?")
}

// copyable shows text whole, with a button that copies it. what completes the button's name.
func copyable(what, text string) template.HTML {
	return trusted(`<div class="copy"><pre><code>%s</code></pre>`+
		`<button type="button" class="quiet small" data-copy aria-label="Copy %s">Copy</button></div>`, text, what)
}
