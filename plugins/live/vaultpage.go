package live

import (
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/page"
)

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
func (h handlers) keyForm(r *http.Request, stored VaultEntry) (form keyForm, err error) {
	was := r.PostFormValue("was")
	if r.PostForm.Has("for") {
		stored.AllAgents = r.PostFormValue("for") == "everyone"
		stored.Agents = r.PostForm["agent"]
	}
	agents, err := h.agentCheckboxes(r, stored.Agents)
	if !r.PostForm.Has("for") {
		var checked []string
		for _, agent := range agents {
			if agent.Checked {
				checked = append(checked, agent.ID)
			}
		}
		was = borrowers(stored.AllAgents, checked)
	}
	return keyForm{stored.Name, stored.AllAgents, agents, was, stored.CreatedAt}, err
}

func borrowers(all bool, ids []string) string {
	if all {
		return "everyone"
	}
	return "chosen " + strings.Join(ids, " ")
}

// formSecret leaves out the line break that a copied value often ends with, as the command does.
func formSecret(r *http.Request) string {
	return strings.TrimSuffix(strings.TrimPrefix(page.Text(r, "value"), "\ufeff"), "\n")
}

func formChange(r *http.Request) (change VaultChange) {
	if r.PostFormValue("for") == "everyone" {
		change.AllAgents = new(true)
	} else {
		change.Agents = append([]string{}, r.PostForm["agent"]...)
	}
	return change
}

func (h handlers) showVault(w http.ResponseWriter, r *http.Request, problem error) error {
	entries, err := h.chat.Vault(r.Context())
	if err != nil {
		return err
	}
	form, err := h.keyForm(r, VaultEntry{Name: r.PostFormValue("name"), AllAgents: true})
	if err != nil {
		return err
	}
	return templates.ShowProblem(w, "vault.html", map[string]any{"Entries": entries, "Form": form}, problem)
}

func (h handlers) addKey(w http.ResponseWriter, r *http.Request) error {
	change := formChange(r)
	change.Value = new(formSecret(r))
	change.OnlyNew = true
	entry, err := h.chat.SetSecret(r.Context(), r.PostFormValue("name"), change)
	if err != nil {
		return err
	}
	return page.Done(w, vaultPage, entry.Name+" is stored.")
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
	if err == nil {
		err = checkSeen(r, entry.Name, entry.UpdatedAt)
	}
	if err == nil {
		entry, err = h.chat.RemoveSecret(r.Context(), entry.Name)
	}
	if err != nil {
		return err
	}
	return page.Done(w, vaultPage, entry.Name+" is removed.")
}

func (h handlers) showKey(w http.ResponseWriter, r *http.Request, problem error) error {
	entry, err := h.chat.VaultEntry(r.Context(), r.URL.Query().Get("name"))
	if err != nil {
		return err
	}
	form, err := h.keyForm(r, entry)
	if err != nil {
		return err
	}
	return templates.ShowProblem(w, "key.html", form, problem)
}

func (h handlers) saveKey(w http.ResponseWriter, r *http.Request) error {
	name := r.URL.Query().Get("name")
	stored, err := h.chat.VaultEntry(r.Context(), name)
	if err != nil { // a removed key would come back, for all agents
		return err
	}
	if err := checkSeen(r, stored.Name, stored.CreatedAt); err != nil {
		return err
	}
	change := formChange(r)
	// If the boxes were not touched, leave the grants alone: an old tab must not restore one that was since removed.
	if borrowers(change.AllAgents != nil, change.Agents) == r.PostFormValue("was") {
		change = VaultChange{}
	}
	if value := formSecret(r); value != "" {
		change.Value = &value
	}
	entry, err := h.chat.SetSecret(r.Context(), name, change)
	if err != nil {
		return err
	}
	return page.Done(w, vaultPage, entry.Name+" is saved.")
}
