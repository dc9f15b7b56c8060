package main

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

func TestRulesRefuseAndAsk(t *testing.T) {
	host := sdktest.New(t, newPlugin())
	_, err := host.Configure("rules", map[string]any{
		"refuse": map[string]string{
			"No rm -rf on prod.": `"prod" in node.tags && text.matches("rm +-(rf|fr)")`,
			"No force.":          `args.?force.orValue(false) != false`,
			"Admins only.":       `tool == "reboot" && user.role != "admin"`,
			"Too many.":          `tool == "scale" && args.replicas > 10`,
		},
		"ask": map[string]string{"A change to prod.": `"prod" in node.tags && !read_only && caller.kind != "owner"`},
	})
	if err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		tool, tag, caller, arguments string
		want                         sdktest.Decision
		reason                       string
	}{
		{"exec", "prod", "ci", `{"command":"rm -rf /"}`, sdktest.Refused, "No rm -rf"},
		{"exec", "prod", "ci", `{"run":{"argv":["rm","-fr","/"]}}`, sdktest.Refused, "No rm -rf"},
		{"exec", "dev", "ci", `{"command":"rm -rf /"}`, sdktest.Allowed, ""},
		{"exec", "prod", "ci", `{"command":"ls"}`, sdktest.AsksOwner, "A change"},
		{"exec", "prod", "", `{"command":"ls"}`, sdktest.Allowed, ""},
		{"reboot", "dev", "ci", `{}`, sdktest.Refused, "Admins only"},
		{"push", "dev", "ci", `{"force":"true"}`, sdktest.Refused, "No force"},
		{"push", "dev", "ci", `{"force":false}`, sdktest.Allowed, ""},
		{"scale", "dev", "ci", `{"replicas":10}`, sdktest.Allowed, ""},
		{"scale", "dev", "ci", `{"replicas":11}`, sdktest.Refused, "Too many"},
		{"scale", "dev", "ci", `{"replicas":"11"}`, sdktest.Refused, "cannot be decided"},
		{"scale", "dev", "ci", `{"Replicas":11}`, sdktest.Refused, "no such key: replicas"},
		{"scale", "dev", "ci", `{"replicas":1e999}`, sdktest.Refused, "cannot be read"},
	} {
		got, err := host.Judge("rules", "check", sdk.Call{
			Tool: c.tool, Node: sdk.Node{Tags: []string{c.tag}}, Arguments: json.RawMessage(c.arguments),
			Caller: sdk.Caller{Name: c.caller, User: sdk.User{ID: "user_ada", Role: sdk.Member}},
		})
		if err != nil || got.Decision != c.want || !strings.Contains(got.Reason, c.reason) {
			t.Errorf("%+v: got %+v, %v", c, got, err)
		}
	}
}

func TestAWrongRuleIsRefusedAndTheOldOnesStay(t *testing.T) {
	host := sdktest.New(t, newPlugin())
	configure := func(expression string) error {
		_, err := host.Configure("rules", map[string]any{"refuse": map[string]string{"No.": expression}})
		return err
	}
	if err := configure(`node.tags == []`); err != nil {
		t.Fatal(err)
	}
	for expression, want := range map[string]string{
		`node.tag == "prod"`: "undeclared reference", `tool`: "true or false", `text.matches("(")`: "invalid matches",
		`tool = "a"`: "Syntax error",
	} {
		if err := configure(expression); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v", expression, err)
		}
	}
	got, err := host.Judge("rules", "check", sdk.Call{Tool: "any"})
	if got.Decision != sdktest.Refused || got.Reason != "No." {
		t.Errorf("got %+v, %v", got, err)
	}
}
