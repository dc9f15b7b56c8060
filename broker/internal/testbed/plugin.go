package testbed

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/fixture"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/hostcore"
)

// Alpha is the fixture plugin that most tests install.
var Alpha = fixture.Options{Name: "alpha", Version: "1"}

// Install installs fixture plugins, which must succeed.
func (b *Broker) Install(opts ...fixture.Options) {
	b.T.Helper()
	for _, o := range opts {
		check.Equal(b.T, "install", b.TryInstall(o), "")
	}
}

// Plugin describes a plugin.
func (b *Broker) Plugin(name string) (info pluginhost.Info) {
	b.T.Helper()
	b.Manage(http.MethodGet, "/v1/plugins/"+name, nil, &info)
	return info
}

// CallAlpha makes the plugin alpha do one of the things that package fixture lists.
func (c Client) CallAlpha(what string, args ...string) CallResult {
	return c.Call("alpha_do", must.Encode(fixture.Request{Do: what, Args: args}))
}

// FixtureScript is a program that runs the fixture, after the shell commands in first.
func FixtureScript(opts fixture.Options, first string) string {
	return fmt.Sprintf("#!/bin/sh\n%s\nexec %s '%s'\n", first, FixturePlugin(), must.Encode(opts))
}

// TryInstallProgram installs a program as a plugin, and returns the error's text or "".
func (b *Broker) TryInstallProgram(program string) string {
	if err := b.TryManage(http.MethodPost, "/v1/plugins", strings.NewReader(program), nil); err != nil {
		return err.Error()
	}
	return ""
}

// TryInstall is TryInstallProgram for a fixture plugin.
func (b *Broker) TryInstall(opts fixture.Options) string {
	return b.TryInstallProgram(FixtureScript(opts, ""))
}

// ConfigureAlpha changes alpha's settings, and returns them as JSON, or the error's text. A secret shows as whether it
// is set.
func (b *Broker) ConfigureAlpha(changes string) string {
	var settings hostcore.Settings
	err := b.TryManage(http.MethodPatch, "/v1/plugins/alpha/settings", json.RawMessage(changes), &settings)
	if err != nil {
		return err.Error()
	}
	for name, set := range settings.Secrets {
		settings.Values[name] = json.RawMessage(must.Encode(set))
	}
	return must.Encode(settings.Values)
}

// CallAlphaAsOwner is CallAlpha on the local socket, and returns the result's text.
func (b *Broker) CallAlphaAsOwner(what string, args ...string) string {
	b.T.Helper()
	var result struct{ Content []struct{ Text string } }
	b.Manage(http.MethodPost, "/v1/tools/alpha_do/call", fixture.Request{Do: what, Args: args}, &result)
	return result.Content[0].Text
}
