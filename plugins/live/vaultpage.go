package live

import (
	"cmp"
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

// formSecret leaves out the line break that a copied value often ends with, as the command does.
func formSecret(r *http.Request) string {
	return strings.TrimSuffix(strings.TrimPrefix(page.Text(r, "value"), "\ufeff"), "\n")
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
	change.Value = new(formSecret(r))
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
	if value := formSecret(r); value != "" {
		change.Value = &value
	}
	entry, err := h.chat.SetSecret(r.Context(), name, change)
	return done(w, vaultPage, entry.Name+" is saved.", err)
}
