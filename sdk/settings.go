package sdk

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/url"
	"reflect"
	"strings"
	"sync/atomic"

	"github.com/nexusd/nexusd/sdk/protocol"
)

// Settings holds a plugin's current settings. The owner changes them with
// "nexusd plugin config", and they apply without a restart.
type Settings[T any] struct {
	// Apply, if set, sees the settings before they count, at the start too. Its
	// error refuses them and is shown to the owner. It must accept the defaults,
	// since settings can be changed only once the plugin is installed.
	Apply func(T) error

	current atomic.Pointer[T]
	plugin  *Plugin
	decode  func(changed []byte) (T, error)
}

// Get returns the current settings.
func (s *Settings[T]) Get() T { return *s.current.Load() }

// WarnWith has warn look at each change before it is made. warn returns a sentence if the change would
// delete data or send it somewhere new, and the owner must then confirm it. Otherwise it returns "".
func (s *Settings[T]) WarnWith(warn func(ctx context.Context, current, next T) (string, error)) {
	AddMethod(s.plugin, protocol.SettingsWarningMethod, func(ctx context.Context, raw json.RawMessage) (string, error) {
		next, err := s.decode(raw)
		if err != nil {
			return "", err
		}
		return warn(ctx, s.Get(), next)
	})
}

// AddSettings gives the plugin settings. T is a struct, described as a tool's
// input is. A field tagged secret:"true", and any setting that holds one, can be
// written but is never shown.
func AddSettings[T any](p *Plugin, defaults T) *Settings[T] {
	schema, err := schemaOf[T](forInput)
	panicIf(err, "the settings")
	encodedDefaults, err := marshal(&defaults)
	panicIf(err, "the settings")
	var byName map[string]json.RawMessage
	panicIf(json.Unmarshal(encodedDefaults, &byName), "the settings")

	schema.Required = nil // each has its default
	for _, field := range jsonFields(reflect.TypeFor[T]()) {
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		name = cmp.Or(name, field.Name)
		if property := schema.Properties[name]; property != nil {
			property.WriteOnly = holdsSecret(field)
			if !property.WriteOnly {
				property.Default = byName[name]
			}
		}
	}
	p.manifest.SettingsSchemaJson, err = marshal(schema)
	panicIf(err, "the settings")

	settings := &Settings[T]{plugin: p}
	settings.current.Store(&defaults)
	settings.decode = func(changed []byte) (T, error) {
		// Member by member, so that a map that is set replaces the default one.
		var merged map[string]json.RawMessage
		var next T
		err := cmp.Or(json.Unmarshal(encodedDefaults, &merged), json.Unmarshal(changed, &merged))
		encoded, encodeErr := marshal(merged)
		if err := cmp.Or(err, encodeErr, json.Unmarshal(encoded, &next)); err != nil {
			return next, Invalidf("The settings do not fit this plugin: %v.", err)
		}
		return next, nil
	}
	p.configure = func(changed []byte) error {
		next, err := settings.decode(changed)
		if err == nil && settings.Apply != nil {
			err = settings.Apply(next)
		}
		if err == nil {
			settings.current.Store(&next)
		}
		return err
	}
	return settings
}

// Endpoint is an outside service as settings name it, with the key that is sent to it.
type Endpoint struct{ URL, Key string }

// KeyWarning is a warning for Settings.WarnWith if moving to next would send e's key to another server, or else "".
func (e Endpoint) KeyWarning(next Endpoint) string {
	from := originOf(e.URL)
	to := originOf(next.URL)
	if e.Key == "" || e.Key != next.Key || from == "" || to == "" || from == to {
		return ""
	}
	return fmt.Sprintf("The stored API key, which was set for %s, would be sent to %s. "+
		"To avoid that, replace or remove the key in the same change.", from, to)
}

func originOf(address string) string {
	u, err := url.Parse(strings.TrimSpace(address))
	if err != nil || u.Host == "" {
		return ""
	}
	return u.Scheme + "://" + strings.ToLower(u.Host)
}
