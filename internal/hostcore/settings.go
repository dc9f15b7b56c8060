package hostcore

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"maps"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/google/jsonschema-go/jsonschema"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/schemacheck"
	"github.com/nexusd/nexusd/sdk/protocol"
)

const maxSettings = 256 << 10

// Settings is what the owner may see of a plugin's settings.
type Settings struct {
	// Values has each setting that is not secret, or its default.
	Values map[string]json.RawMessage `json:"values"`
	// Secrets says of each secret setting whether it is set.
	Secrets map[string]bool `json:"secrets"`
	Schema  json.RawMessage `json:"schema,omitempty"`
}

// storedSettings holds only what the owner has set.
type storedSettings struct {
	Values map[string]json.RawMessage `json:"values"`
	// Secret remembers what was written as a secret, whatever a later version calls it.
	Secret map[string]bool `json:"secret"`
}

func (s *State) storedSettings() (storedSettings, error) {
	stored := storedSettings{map[string]json.RawMessage{}, map[string]bool{}}
	err := s.KV.View(func(tx Tx) error {
		sealed, err := tx.Get(settingsKey)
		if err != nil || sealed == nil {
			return err
		}
		data, err := s.sealer.Open(sealed, settingsKey)
		return cmp.Or(err, json.Unmarshal(data, &stored))
	})
	return stored, err
}

// SettingsRevision is different after each change of the settings, and tells nothing of them.
func (s *State) SettingsRevision() (revision [sha256.Size]byte) {
	_ = s.KV.View(func(tx Tx) error { // after a failure, it differs from that of any stored settings
		sealed, err := tx.Get(settingsKey)
		if err == nil {
			revision = sha256.Sum256(sealed)
		}
		return err
	})
	return revision
}

// Settings shows the settings of a plugin with this declaration.
func (s *State) Settings(d *Declaration) (Settings, error) {
	stored, err := s.storedSettings()
	shown := Settings{map[string]json.RawMessage{}, map[string]bool{}, d.GetSettingsSchemaJson()}
	for name, property := range d.settings.Schema().Properties {
		value, set := stored.Values[name]
		switch {
		case d.secrets[name] || stored.Secret[name]:
			shown.Secrets[name] = set
		case set:
			shown.Values[name] = value
		default:
			shown.Values[name] = property.Default
		}
	}
	return shown, err
}

// Configure changes some settings; null resets one. apply is given all that are
// set, and can refuse them; save stores them. Only one Configure may run at a time.
func (s *State) Configure(
	d *Declaration, changes map[string]json.RawMessage, apply func(settings []byte) error, save Updater,
) error {
	stored, err := s.storedSettings()
	if err != nil {
		return err
	}
	for name, value := range changes {
		if _, set := stored.Values[name]; set && string(value) == "null" {
			delete(stored.Values, name)
			delete(stored.Secret, name)
		} else if err := d.checkSetting(name, value); err != nil {
			return err
		} else if string(value) != "null" {
			stored.Values[name] = value
			stored.Secret[name] = d.secrets[name]
		}
	}
	values, err := json.Marshal(stored.Values)
	if err != nil {
		return err
	} else if len(values) > maxSettings {
		return fault.New(fault.RequestTooLarge, "A plugin's settings may be %d KiB in all.", maxSettings>>10)
	}
	whole := mcp.Encode(stored) // json.Marshal would show the owner \u0026 for each &
	if err := apply(values); err != nil {
		return err
	}
	defer s.changes.add("")
	return save(func(tx Tx) error { return tx.Set(settingsKey, s.sealer.Seal(whole, settingsKey)) })
}

// IsFirstUsers reports whether a setting concerns the first user's private data.
func (d *Declaration) IsFirstUsers(setting string) bool {
	property := d.settings.Schema().Properties[setting]
	return property != nil && property.Extra[protocol.FirstUserKeyword] == true
}

func (d *Declaration) checkSetting(name string, raw json.RawMessage) error {
	properties := d.settings.Schema().Properties
	if properties[name] == nil {
		return fault.New(fault.InvalidArgument, "The plugin %s has no setting %.64q. It has: %s.",
			d.GetName(), name, cmp.Or(strings.Join(slices.Sorted(maps.Keys(properties)), ", "), "none"))
	}
	var value any
	err := json.Unmarshal(raw, &value)
	if err == nil && value != nil {
		err = d.settings.Validate(map[string]any{name: value})
	}
	if err == nil {
		return nil
	}
	switch clause := schemacheck.Explain(name, properties[name], value); {
	case clause != "" && !d.secrets[name]:
		return fault.New(fault.InvalidArgument, "Nothing was changed: %s.", clause)
	case d.secrets[name]: // the validator's message quotes the value
		return fault.New(fault.InvalidArgument, "The value does not fit the setting %s.", name)
	}
	return fault.New(fault.InvalidArgument,
		"The value does not fit the setting %s: %s.", name, strings.TrimPrefix(err.Error(), "validating root: "))
}

var pointerEscapes = strings.NewReplacer("~1", "/", "~0", "~")

// secretsOf reports, for each setting, whether it or any part of it is write-only.
// It reads the schema as plain JSON, so that no keyword can hide a part.
func secretsOf(schema *jsonschema.Schema) (map[string]bool, error) {
	encoded, err := json.Marshal(schema)
	var root any
	if err := cmp.Or(err, json.Unmarshal(encoded, &root)); err != nil {
		return nil, err
	}
	index := schemaIndex{resources: []any{root}, anchors: map[string][]any{}}
	index.add(root)
	// The root's other keywords, such as allOf, can mark any setting, so such a mark hides them all.
	others, _ := root.(map[string]any)
	others = maps.Clone(others)
	for _, keyword := range []string{"properties", "$defs", "definitions"} {
		delete(others, keyword)
	}
	hidesAll := index.hasWriteOnly(others, map[string]bool{})
	secrets := map[string]bool{}
	for name := range schema.Properties {
		secrets[name] = hidesAll || index.hasWriteOnly(child(child(root, "properties"), name), map[string]bool{})
	}
	return secrets, nil
}

// schemaIndex finds what references lead to, which the validator does not tell.
type schemaIndex struct {
	resources []any // the root, and each schema with an $id
	anchors   map[string][]any
}

func (x *schemaIndex) add(value any) {
	if id, ok := child(value, "$id").(string); ok {
		x.resources = append(x.resources, value)
		anchor := fragmentOf(id) // as draft 7 writes one
		x.anchors[anchor] = append(x.anchors[anchor], value)
	}
	for _, keyword := range []string{"$anchor", "$dynamicAnchor"} {
		if anchor, ok := child(value, keyword).(string); ok {
			x.anchors[anchor] = append(x.anchors[anchor], value)
		}
	}
	for _, part := range children(value) {
		x.add(part)
	}
}

// targets looks in every resource, whichever the reference names. At worst that hides a setting that is no secret.
func (x *schemaIndex) targets(fragment string) []any {
	if fragment != "" && fragment[0] != '/' {
		return x.anchors[fragment]
	}
	found := slices.Clone(x.resources)
	for _, step := range strings.Split(fragment, "/")[1:] {
		for i := range found {
			found[i] = child(found[i], pointerEscapes.Replace(step))
		}
	}
	return found
}

func (x *schemaIndex) hasWriteOnly(value any, followed map[string]bool) bool {
	if writeOnly, _ := child(value, "writeOnly").(bool); writeOnly {
		return true
	}
	parts := children(value)
	for _, keyword := range []string{"$ref", "$dynamicRef"} {
		if ref, ok := child(value, keyword).(string); ok && !followed[ref] {
			followed[ref] = true
			parts = slices.Concat(parts, x.targets(fragmentOf(ref)))
		}
	}
	return slices.ContainsFunc(parts, func(part any) bool { return x.hasWriteOnly(part, followed) })
}

func fragmentOf(ref string) string {
	parsed, err := url.Parse(ref)
	if err != nil {
		return ""
	}
	return parsed.Fragment
}

func child(value any, name string) any {
	if object, ok := value.(map[string]any); ok {
		return object[name]
	}
	array, _ := value.([]any)
	i, err := strconv.Atoi(name)
	if err != nil || i < 0 || i >= len(array) {
		return nil
	}
	return array[i]
}

func children(value any) []any {
	if object, ok := value.(map[string]any); ok {
		return slices.Collect(maps.Values(object))
	}
	array, _ := value.([]any)
	return array
}
