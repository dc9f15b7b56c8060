// Command mask-plugin masks credentials in results, by the rules of gitleaks (github.com/gitleaks/gitleaks).
package main

import (
	"bytes"
	"context"
	"encoding/json"
	"slices"
	"sync/atomic"

	"github.com/nexusd/nexusd/sdk"
)

type settings struct {
	Patterns  []string `json:"patterns" jsonschema:"further regular expressions; one with a group masks only that"`
	SkipRules []string `json:"skip_rules" jsonschema:"ids of rules to leave out, as the masks name them"`
	SkipTools []string `json:"skip_tools" jsonschema:"tools that may take and return credentials"`
}

func main() { newPlugin().Serve() }

func newPlugin() *sdk.Plugin {
	p := sdk.New("mask")
	p.Description = "Masks credentials in results."
	var current atomic.Pointer[scanner]
	config := sdk.AddSettings(p, settings{Patterns: []string{}, SkipRules: []string{}, SkipTools: []string{}})
	config.Apply = func(s settings) error {
		next, err := newScanner(s.Patterns, s.SkipRules)
		if err == nil {
			current.Store(next)
		}
		return err
	}
	skips := func(call sdk.Call) bool {
		return slices.Contains(config.Get().SkipTools, call.Tool) ||
			slices.Contains(config.Get().SkipTools, call.ListedAs)
	}
	sdk.AddGuard(p, sdk.Guard{
		Name: "results", Description: "Masks credentials, and keeps the masks from being written back.",
		// A model that edits a file which it has read would otherwise replace the credentials with their masks.
		Before: func(_ context.Context, call sdk.Call) (sdk.Verdict, error) {
			if !call.ReadOnly && !skips(call) && bytes.Contains(call.Arguments, []byte(maskPrefix)) {
				return sdk.Refuse("The arguments have a mask in place of a credential, which writing it would " +
					"destroy. Change only the parts around it."), nil
			}
			return sdk.Allow(), nil
		},
		After: func(ctx context.Context, call sdk.Call) (sdk.Verdict, error) {
			if skips(call) {
				return sdk.Allow(), nil
			}
			masked, err := current.Load().maskJSON(ctx, call.Result)
			if err != nil || masked == nil {
				return sdk.Allow(), err
			}
			return sdk.Change(json.RawMessage(masked)), nil
		},
	})
	return p
}
