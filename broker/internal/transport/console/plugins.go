package console

import (
	"crypto/sha256"
	"fmt"
	"strings"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

func showPlugins(r *request) error { return r.show("plugins.html", r.admin.Plugins()) }

func showPlugin(r *request) error {
	info, err := r.admin.Plugin(r.PathValue("plugin"))
	if err != nil {
		return err
	}
	settings, err := r.settingsForm(info.Name)
	if err != nil {
		return err
	}
	return r.show("plugin.html", map[string]any{"Plugin": info, "Settings": settings})
}

func controlPlugin(r *request) error {
	action := r.PostFormValue("do")
	notice := map[string]string{
		"restart": "A new process has taken over.", "enable": "The plugin is enabled.",
		"disable": "The plugin is disabled, and keeps its data.",
	}[action]
	_, err := r.admin.ControlPlugin(r.Context(), r.PathValue("plugin"), action)
	return r.reload(err, notice)
}

func removePlugin(r *request) error {
	err := r.admin.RemovePlugin(r.Context(), r.PathValue("plugin"), false)
	return r.finish(err, pluginsPath, "The plugin is removed. Its data waits for the next install.")
}

// settingsAction is the "do" of a plugin's settings, which on the plugin's own page is kept from it.
const settingsAction = "nexus-settings"

var acronyms = strings.NewReplacer(" api ", " API ", " url ", " URL ", " id ", " ID ")

// storedFields has a plugin's settings as they are, but for secrets.
func (r *request) storedFields(plugin string) ([]field, error) {
	settings, err := r.admin.Settings(plugin)
	fields := fieldsOf(mcp.AsObject(settings.Schema))
	for i := range fields {
		f := &fields[i]
		f.Label = strings.TrimSuffix(sentence(acronyms.Replace(" "+strings.ReplaceAll(f.Name, "_", " ")+" ")), ".")
		f.IsSet, f.Secret = settings.Secrets[f.Name]
		f.Value = f.shown(settings.Values[f.Name])
		f.Required = false
		f.OneLine = f.Kind == "text" && !strings.ContainsAny(f.Value+f.Hint, "\r\n")
	}
	return fields, err
}

type settingsForm struct {
	Fields []field
	// Confirmation is the value of the box that overrides the plugin's warning, if there is one.
	Confirmation string
}

// settingsForm keeps what a refused form had. It is nil for a plugin without settings.
func (r *request) settingsForm(plugin string) (*settingsForm, error) {
	fields, err := r.storedFields(plugin)
	if err != nil || len(fields) == 0 {
		return nil, err
	}
	for i, f := range fields {
		if !f.Secret {
			fields[i].Value = plainLines(r.Submitted(f.Input(), f.Value))
			fields[i].Was = r.Was(f.Input(), f.Value)
		}
	}
	form := &settingsForm{Fields: fields}
	if fault.Is(r.problem, fault.ConfirmationRequired) {
		form.Confirmation = r.digestOf(fields)
	}
	return form, nil
}

// digestOf ties a confirmation to the values that were warned of, so that it covers no later edit.
func (r *request) digestOf(fields []field) string {
	digest := sha256.New()
	for _, f := range fields {
		if !f.Secret {
			fmt.Fprintf(digest, "%q", f.typed(r.PostForm))
		}
	}
	return fmt.Sprintf("%.8x", digest.Sum(nil))
}

// saveSettings sends only what was edited, so that the rest keeps following its default. An emptied field is reset.
func (r *request) saveSettings(plugin string) error {
	fields, err := r.storedFields(plugin)
	if err != nil {
		return err
	}
	changes := map[string]mcp.Raw{}
	for _, f := range fields {
		value, err := f.read(r.PostForm)
		edited := f.typed(r.PostForm) != r.Was(f.Input(), f.Value) || r.Checked("forget", f.Name)
		switch {
		case err != nil:
			return err
		case !edited || !r.PostForm.Has(f.Input()):
		case value == nil:
			changes[f.Name] = mcp.Raw("null")
		default:
			changes[f.Name] = value
		}
	}
	if len(changes) == 0 {
		return r.reload(nil, "Nothing was different.")
	}
	if err := r.admit(&changes); err != nil {
		return err
	}
	err = r.admin.ChangeSettings(r.Context(), plugin, changes, r.Checked("confirmed", r.digestOf(fields)))
	return r.reload(err, "The settings are saved, and in effect.")
}
