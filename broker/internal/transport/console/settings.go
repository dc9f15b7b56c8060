package console

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"strings"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

// saveSettings is the "do" of a plugin's settings, which on the plugin's own page is kept from it.
const saveSettings = "nexus-settings"

var acronyms = strings.NewReplacer(" api ", " API ", " url ", " URL ", " id ", " ID ")

// storedFields has a plugin's settings as they are, but for secrets.
func (c *Console) storedFields(plugin string) ([]field, error) {
	settings, err := c.Plugins.Settings(plugin)
	fields := fieldsOf(mcp.AsObject(settings.Schema))
	for i := range fields {
		f := &fields[i]
		f.Label = strings.TrimSuffix(sentence(acronyms.Replace(" "+strings.ReplaceAll(f.Name, "_", " ")+" ")), ".")
		f.IsSet, f.Secret = settings.Secrets[f.Name]
		f.Value, f.Required = f.shown(settings.Values[f.Name]), false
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
func (c *Console) settingsForm(v *request, plugin string) (*settingsForm, error) {
	fields, err := c.storedFields(plugin)
	for i, f := range fields {
		if !f.Secret {
			fields[i].Value, fields[i].Was = plainLines(v.Submitted(f.Input(), f.Value)), v.Was(f.Input(), f.Value)
		}
	}
	if err != nil || len(fields) == 0 {
		return nil, err
	}
	form := &settingsForm{Fields: fields}
	if fault.Is(v.problem, fault.ConfirmationRequired) {
		form.Confirmation = v.digestOf(fields)
	}
	return form, nil
}

// digestOf ties a confirmation to the values that were warned of, so that it covers no later edit.
func (v *request) digestOf(fields []field) string {
	digest := sha256.New()
	for _, f := range fields {
		if !f.Secret {
			fmt.Fprintf(digest, "%q", f.typed(v.PostForm))
		}
	}
	return fmt.Sprintf("%.8x", digest.Sum(nil))
}

// saveSettings sends only what was edited, so that the rest goes on following its default. An emptied field returns to
// that.
func (c *Console) saveSettings(v *request, plugin string) error {
	fields, err := c.storedFields(plugin)
	if err != nil {
		return err
	}
	var changes mcp.Object
	for _, f := range fields {
		value, err := f.read(v.PostForm)
		switch {
		case err != nil:
			return err
		case f.typed(v.PostForm) == v.Was(f.Input(), f.Value) && !v.Checked("forget", f.Name) ||
			!v.PostForm.Has(f.Input()):
		case value == nil:
			changes.Set(f.Name, mcp.Raw("null"))
		default:
			changes.Set(f.Name, value)
		}
	}
	if len(changes) == 0 {
		return v.again(nil, "Nothing was different.")
	}
	target := fmt.Sprint(route("plugins", plugin, "settings"), "?confirmed=", v.Checked("confirmed", v.digestOf(fields)))
	return v.again(v.change(http.MethodPatch, target, changes.JSON()), "The settings are saved, and in effect.")
}
