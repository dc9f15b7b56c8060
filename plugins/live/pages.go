package live

import (
	"cmp"
	"embed"
	"html/template"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/page"
)

const (
	chatPage   = "/live"
	agentsPage = chatPage + "/agents"
	vaultPage  = chatPage + "/vault"
	perPage    = 50
)

//go:embed pages
var pageFiles embed.FS

var templates = sync.OnceValue(func() page.Templates {
	return page.Parse(pageFiles, "pages/*.html",
		template.FuncMap{"threadPage": threadPage, "plainPreview": plainPreview, "mayWriteTo": mayWriteTo})
})

func threadPage(idOrName string) string { return chatPage + "/chat/" + url.PathEscape(idOrName) }

// actions take a page's forms, by their field "do".
type actions map[string]page.Handler

func (h handlers) addPages(p *sdk.Plugin) {
	routes := http.NewServeMux()
	add := func(path string, view page.View, forms actions) {
		routes.Handle("GET "+path, page.Handler(view.Show))
		routes.Handle("POST "+path, page.Handler(func(w http.ResponseWriter, r *http.Request) error {
			action := forms[r.PostFormValue("do")]
			if action == nil {
				return sdk.Invalidf("The form is damaged. Load the page again.")
			}
			return view.Submit(action)(w, r)
		}))
	}
	add(chatPage, show("chat.html", h.chatView), nil)
	add(chatPage+"/chat/{thread}", show("chat.html", h.chatView),
		actions{"send": h.sendMessage, "add-key": h.lendKey, "lend-key": h.lendKey, "delete": h.deleteThread})
	add(chatPage+"/group", show("group.html", h.groupView), actions{"create": h.makeGroup})
	add(peoplePage, show("people.html", h.peopleView),
		actions{"allow": h.allowPerson, "stop": h.stopPerson, "write": h.writeToAddress})
	add(agentsPage, h.showAgents, actions{
		"create": showInvitation(h.chat.CreateAgent), "rekey": showInvitation(h.chat.Rekey), "revoke": h.revokeAgent,
	})
	add(agentsPage+"/{agent}/arrival", show("arrival", h.connectStatus), nil)
	add(vaultPage, show("vault.html", h.vaultView), actions{"add": h.addKey, "remove": h.removeKey})
	add(vaultPage+"/key", show("key.html", h.keyView), actions{"save": h.saveKey})
	routes.Handle("/", page.Handler(func(http.ResponseWriter, *http.Request) error {
		return sdk.Errorf(sdk.NotFound, "The console has no such page.")
	}))
	p.AddPage(sdk.Page{Path: chatPage, Title: "Live", Members: true}, routes)
	p.AddPage(sdk.Page{Path: agentsPage, Title: "Agents", SectionOf: "Live", Members: true}, routes)
	p.AddPage(sdk.Page{Path: vaultPage, Title: "Vault", SectionOf: "Live", Members: true}, routes)
}

// show returns a page that renders a template with what load returns.
func show[T any](name string, load func(*http.Request) (T, error)) page.View {
	return func(w http.ResponseWriter, r *http.Request, problem error) error {
		data, err := load(r)
		if err != nil {
			return err
		}
		return templates().ShowProblem(w, name, data, problem)
	}
}

// done is page.Done, unless the form's action has failed with err.
func done(w http.ResponseWriter, to, notice string, err error) error {
	if err != nil {
		return err
	}
	return page.Done(w, to, notice)
}

// awaitChange holds a live region's request until something changes, and returns the next version to wait for.
func (h handlers) awaitChange(r *http.Request) (version string, err error) {
	return h.chat.AwaitChange(r.Context(), r.URL.Query().Get("version"), defaultWait)
}

// listing is the part of a long list that a page shows.
type listing[T any] struct {
	Items []T
	Pager page.Pager
	// Page keeps that part in a link.
	Page string
}

func paginate[T any](r *http.Request, all []T) listing[T] {
	number := r.URL.Query().Get("page")
	// The pager's links repeat the query, and one with a version would wait.
	onlyPage := &http.Request{URL: &url.URL{RawQuery: url.Values{"page": {number}}.Encode()}}
	pager := page.Paginate(onlyPage, len(all), perPage)
	return listing[T]{all[pager.Start:pager.End], pager, number}
}

func (h handlers) showAgents(w http.ResponseWriter, r *http.Request, problem error) error {
	version, errWait := h.awaitChange(r)
	agents, err := h.chat.Agents(r.Context())
	if err := cmp.Or(errWait, err); err != nil {
		return err
	}
	view := map[string]any{"Agents": paginate(r, agents), "Version": version}
	if r.PostFormValue("do") == "create" {
		view["Typed"] = r.PostFormValue("agent")
		existing, err := h.chat.Agent(r.Context(), r.PostFormValue("agent"))
		if err == nil && sdk.Code(problem) == sdk.Conflict { // the original message advises a shell command
			problem = page.At("agent", sdk.Errorf(sdk.Conflict,
				"There is an agent named %s already. Choose another name, or press its “New key” for a new prompt.",
				existing.Name))
		}
	}
	return templates().ShowProblem(w, "agents.html", view, problem)
}

// connectStatus is the live part of the connect panel.
type connectStatus struct {
	Agent
	Version string
}

// showInvitation answers with the prompt itself: no later page can have the key.
func showInvitation(enrol enroller) page.Handler {
	return func(w http.ResponseWriter, r *http.Request) error {
		made, err := enrol.invite(r.Context(), r.PostFormValue("agent"))
		if err != nil {
			return err
		}
		return templates().Show(w, "connect.html",
			map[string]any{"Prompt": made.Prompt, "Status": connectStatus{Agent: made.Agent}})
	}
}

func (h handlers) connectStatus(r *http.Request) (connectStatus, error) {
	version, errWait := h.awaitChange(r)
	agent, err := h.chat.Agent(r.Context(), r.PathValue("agent"))
	return connectStatus{agent, version}, cmp.Or(errWait, err)
}

func (h handlers) revokeAgent(w http.ResponseWriter, r *http.Request) error {
	agent, err := h.chat.Revoke(r.Context(), r.PostFormValue("agent"))
	return done(w, agentsPage, agent.Name+" is revoked.", err)
}

// keyForm has no field for the value, so no page can show it.
type keyForm struct {
	Name      string
	AllAgents bool
	Agents    []agentCheckbox
	// Was is who could use the key when the form was opened.
	Was string
	// Made distinguishes the key from a later one with the same name.
	Made time.Time
}

// keyForm is what a refused form held, or else what is stored.
func (h handlers) keyForm(r *http.Request, stored VaultEntry) (keyForm, error) {
	if was := r.PostFormValue("was"); r.PostForm.Has("for") {
		agents, err := h.agentCheckboxes(r, r.PostForm["agent"])
		return keyForm{stored.Name, r.PostFormValue("for") == "everyone", agents, was, stored.CreatedAt}, err
	}
	agents, err := h.agentCheckboxes(r, stored.Agents)
	var checked []string
	for _, agent := range agents {
		if agent.Checked {
			checked = append(checked, agent.ID)
		}
	}
	return keyForm{stored.Name, stored.AllAgents, agents, borrowers(stored.AllAgents, checked), stored.CreatedAt}, err
}

func borrowers(all bool, ids []string) string {
	if all {
		return "everyone"
	}
	return "chosen " + strings.Join(ids, " ")
}

func formChange(r *http.Request) VaultChange {
	if r.PostFormValue("for") == "everyone" {
		return VaultChange{AllAgents: new(true)}
	}
	return VaultChange{Agents: append([]string{}, r.PostForm["agent"]...)}
}

func (h handlers) vaultView(r *http.Request) (any, error) {
	entries, errEntries := h.chat.Vault(r.Context())
	form, errForm := h.keyForm(r, VaultEntry{Name: r.PostFormValue("name"), AllAgents: true})
	return map[string]any{"Entries": entries, "Form": form}, cmp.Or(errEntries, errForm)
}

func (h handlers) addKey(w http.ResponseWriter, r *http.Request) error {
	change := formChange(r)
	change.Value = new(page.Secret(r, "value"))
	change.OnlyNew = true
	entry, err := h.chat.SetSecret(r.Context(), r.PostFormValue("name"), change)
	return done(w, vaultPage, entry.Name+" is stored.", err)
}

// checkSeen refuses a form whose field "seen" has another time than the key has now.
func checkSeen(r *http.Request, name string, now time.Time) error {
	if r.PostForm.Has("seen") && r.PostFormValue("seen") != strconv.FormatInt(now.UnixNano(), 10) {
		return sdk.Errorf(sdk.Conflict,
			"%s has changed since you opened the page, so nothing was done. Look at it again.", name)
	}
	return nil
}

func (h handlers) removeKey(w http.ResponseWriter, r *http.Request) error {
	entry, err := h.chat.VaultEntry(r.Context(), r.PostFormValue("key"))
	if err := cmp.Or(err, checkSeen(r, entry.Name, entry.UpdatedAt)); err != nil {
		return err
	}
	entry, err = h.chat.RemoveSecret(r.Context(), entry.Name)
	return done(w, vaultPage, entry.Name+" is removed.", err)
}

func (h handlers) keyView(r *http.Request) (keyForm, error) {
	entry, err := h.chat.VaultEntry(r.Context(), r.URL.Query().Get("name"))
	if err != nil {
		return keyForm{}, err
	}
	return h.keyForm(r, entry)
}

func (h handlers) saveKey(w http.ResponseWriter, r *http.Request) error {
	name := r.URL.Query().Get("name")
	stored, err := h.chat.VaultEntry(r.Context(), name) // or a removed key would come back, for all agents
	if err := cmp.Or(err, checkSeen(r, stored.Name, stored.CreatedAt)); err != nil {
		return err
	}
	change := formChange(r)
	// If the boxes were not touched, leave the grants alone: an old tab must not restore one that was since removed.
	if borrowers(change.AllAgents != nil, change.Agents) == r.PostFormValue("was") {
		change = VaultChange{}
	}
	if value := page.Secret(r, "value"); value != "" {
		change.Value = &value
	}
	entry, err := h.chat.SetSecret(r.Context(), name, change)
	return done(w, vaultPage, entry.Name+" is saved.", err)
}
