package notify

import (
	"embed"
	"html/template"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/page"
)

const pagePath = "/notify"

//go:embed pages
var pageFiles embed.FS

var templates = sync.OnceValue(func() page.Templates {
	return page.Parse(pageFiles, "pages/*.html",
		template.FuncMap{"join": strings.Join, "has": slices.Contains[[]string]})
})

func (s *service) addPage(p *sdk.Plugin) {
	view := page.View(s.showPage)
	p.AddPage(sdk.Page{Path: pagePath, Title: "Settings: Notifications"}, page.Routes(map[string]page.Handler{
		"GET " + pagePath: view.Show, "POST " + pagePath: view.Submit(s.submit),
	}))
}

// showPage keeps what was typed into a refused form, except for the URL.
func (s *service) showPage(w http.ResponseWriter, r *http.Request, problem error) error {
	list, err := s.list(r.Context())
	if err != nil {
		return err
	}
	return templates().ShowProblem(w, "receivers.html", map[string]any{
		"List": list, "Name": r.PostFormValue("name"), "Kind": r.PostFormValue("kind"), "Chosen": r.PostForm["event"],
	}, problem)
}

func (s *service) submit(w http.ResponseWriter, r *http.Request) error {
	switch r.PostFormValue("do") {
	case "add":
		return s.submitReceiver(w, r)
	case "test":
		result, err := s.test(r.Context(), r.PostFormValue("receiver"))
		if err != nil {
			return err
		}
		if !result.OK {
			return sdk.Invalidf("The test did not reach %s. %s", result.Name, result.Error)
		}
		return page.Done(w, pagePath, result.Name+" has taken the test notice.")
	case "remove":
		removed, err := s.remove(r.Context(), r.PostFormValue("receiver"))
		if err != nil {
			return err
		}
		return page.Done(w, pagePath, removed.Name+" is removed.")
	}
	return sdk.Invalidf("The form is damaged. Load the page again.")
}

func (s *service) submitReceiver(w http.ResponseWriter, r *http.Request) error {
	in := NewReceiver{Name: strings.TrimSpace(r.PostFormValue("name")), Events: r.PostForm["event"]}
	if r.PostFormValue("kind") == Webhook {
		in.Webhook = r.PostFormValue("url")
	} else {
		in.Ntfy = r.PostFormValue("url")
	}
	added, err := s.add(r.Context(), in)
	if err != nil {
		return err
	}
	if added.Secret != "" { // no later page can have it
		return templates().Show(w, "secret.html", added)
	}
	return page.Done(w, pagePath, added.Name+" is added. Send it a test.")
}
