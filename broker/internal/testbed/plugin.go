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

var Alpha = fixture.Options{Name: "alpha", Version: "1"}

func (b *Broker) Install(opts ...fixture.Options) {
	b.T.Helper()
	for _, o := range opts {
		check.Equal(b.T, "install", b.TryInstall(o), "")
	}
}

func (b *Broker) Plugin(name string) (info pluginhost.Info) {
	b.T.Helper()
	b.Manage(http.MethodGet, "/v1/plugins/"+name, nil, &info)
	return info
}

func (c Client) CallAlpha(what string, args ...string) CallResult {
	return c.Call("alpha_do", must.Encode(fixture.Request{Do: what, Args: args}))
}

// FixtureScript is a program that runs the fixture, after the shell commands in first.
func FixtureScript(opts fixture.Options, first string) string {
	return fmt.Sprintf("#!/bin/sh\n%s\nexec %s '%s'\n", first, FixturePlugin(), must.Encode(opts))
}

func (b *Broker) TryInstallProgram(program string) string {
	if err := b.TryManage(http.MethodPost, "/v1/plugins", strings.NewReader(program), nil); err != nil {
		return err.Error()
	}
	return ""
}

func (b *Broker) TryInstall(opts fixture.Options) string {
	return b.TryInstallProgram(FixtureScript(opts, ""))
}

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

func (b *Broker) CallAlphaAsOwner(what string, args ...string) string {
	b.T.Helper()
	var result struct{ Content []struct{ Text string } }
	b.Manage(http.MethodPost, "/v1/tools/alpha_do/call", fixture.Request{Do: what, Args: args}, &result)
	return result.Content[0].Text
}
