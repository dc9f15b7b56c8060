package main

import (
	"os"
	"runtime"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/plugins/evolution"
	"github.com/nexusd/nexusd/plugins/live"
	"github.com/nexusd/nexusd/plugins/notes"
	"github.com/nexusd/nexusd/plugins/recall"
	"github.com/nexusd/nexusd/plugins/vector"
	"github.com/nexusd/nexusd/plugins/workflow"
	"github.com/nexusd/nexusd/sdk"
)

// bundledCommand starts this program as one of its plugins.
const bundledCommand = "bundled-plugin"

func bundledPlugins() []*sdk.Plugin {
	plugins := []*sdk.Plugin{recall.New(), vector.New(), workflow.New(), notes.New(), evolution.New(), live.New()}
	for _, p := range plugins {
		p.Version = cliutil.Version(version)
	}
	return plugins
}

// serveBundledIfAsked comes before the commands, whose flags and signal handling are not a plugin's.
func serveBundledIfAsked() {
	if len(os.Args) != 3 || os.Args[1] != bundledCommand {
		return
	}
	for _, p := range bundledPlugins() {
		if p.Manifest().GetName() == os.Args[2] {
			p.Serve()
		}
	}
}

func newBroker(config broker.Config) (*broker.Broker, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	path := self
	if runtime.GOOS == "linux" {
		path = "/proc/self/exe" // still this version, after an upgrade has replaced the file
	}
	for _, p := range bundledPlugins() {
		manifest := p.Manifest()
		config.Bundled = append(config.Bundled,
			broker.Bundled{Manifest: manifest, Path: path, Args: []string{self, bundledCommand, manifest.GetName()}})
	}
	config.BundledOperations = bundledOperations()
	return broker.New(config)
}
