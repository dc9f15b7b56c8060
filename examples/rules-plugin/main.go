// Command rules-plugin refuses calls, or holds them for approval, by CEL expressions in its settings.
package main

import (
	"context"
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"sync/atomic"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/ext"

	"github.com/nexusd/nexusd/sdk"
)

type settings struct {
	Refuse map[string]string `json:"refuse" jsonschema:"CEL expressions, by the reason that a refused caller reads"`
	Ask    map[string]string `json:"ask" jsonschema:"CEL expressions, by the reason that you read before you approve"`
}

type rule struct {
	reason  string
	program cel.Program
	verdict sdk.Verdict
}

func main() { newPlugin().Serve() }

func newPlugin() *sdk.Plugin {
	p := sdk.New("rules")
	p.Description = "Refuses calls, or asks for your approval, by rules in CEL."
	var rules atomic.Pointer[[]rule]
	sdk.AddSettings(p, settings{Refuse: map[string]string{}, Ask: map[string]string{}}).Apply = func(s settings) error {
		refusing, err := compile(s.Refuse, sdk.Refuse)
		if err != nil {
			return err
		}
		asking, err := compile(s.Ask, sdk.AskOwner)
		if err == nil {
			rules.Store(new(slices.Concat(refusing, asking)))
		}
		return err
	}
	sdk.AddGuard(p, sdk.Guard{
		Name: "check", Description: "Applies the rules in the plugin's settings.",
		Before: func(ctx context.Context, call sdk.Call) (sdk.Verdict, error) {
			return judge(ctx, *rules.Load(), call)
		},
	})
	return p
}

// variables are what an expression can read.
func variables(call sdk.Call, args map[string]any) map[string]any {
	return map[string]any{
		"method": call.Method, "tool": call.Tool, "listed_as": call.ListedAs, "server": call.Server,
		"plugin": call.Plugin, "via": call.Via, "read_only": call.ReadOnly, "destructive": call.Destructive,
		"node.id": call.Node.ID, "node.name": call.Node.Name, "node.os": call.Node.OS, "node.tags": call.Node.Tags,
		"caller.kind": string(call.Caller.Kind), "caller.id": call.Caller.ID, "caller.name": call.Caller.Name,
		"user.id": call.Caller.User.ID, "user.name": call.Caller.User.Name, "user.role": string(call.Caller.User.Role),
		"args": args, "text": strings.Join(stringsIn(args, nil), " "),
	}
}

// stringsIn appends a value's strings: a list's in their order, and an object's by the names of its members.
func stringsIn(value any, found []string) []string {
	switch value := value.(type) {
	case string:
		return append(found, value)
	case []any:
		for _, element := range value {
			found = stringsIn(element, found)
		}
	case map[string]any:
		for _, name := range slices.Sorted(maps.Keys(value)) {
			found = stringsIn(value[name], found)
		}
	}
	return found
}

// newEnv declares the variables with their types, so that a misspelt name is refused with the settings.
func newEnv() (*cel.Env, error) {
	options := []cel.EnvOption{ext.Strings(), cel.OptionalTypes(), cel.ASTValidators(cel.ValidateRegexLiterals())}
	for name, value := range variables(sdk.Call{}, nil) {
		kind := cel.StringType
		switch value.(type) {
		case bool:
			kind = cel.BoolType
		case []string:
			kind = cel.ListType(cel.StringType)
		case map[string]any:
			kind = cel.MapType(cel.StringType, cel.DynType)
		}
		options = append(options, cel.Variable(name, kind))
	}
	return cel.NewEnv(options...)
}

func compile(expressions map[string]string, verdict func(string, ...any) sdk.Verdict) (rules []rule, _ error) {
	env, err := newEnv()
	if err != nil {
		return nil, err
	}
	for _, reason := range slices.Sorted(maps.Keys(expressions)) {
		checked, issues := env.Compile(expressions[reason])
		if issues.Err() != nil {
			return nil, sdk.Invalidf("The rule %q is wrong: %v", reason, issues.Err())
		}
		if kind := checked.OutputType(); kind != cel.BoolType && kind != cel.DynType {
			return nil, sdk.Invalidf("The rule %q must be true or false, and gives %v.", reason, kind)
		}
		program, err := env.Program(checked, cel.EvalOptions(cel.OptOptimize), cel.InterruptCheckFrequency(100))
		if err != nil {
			return nil, sdk.Invalidf("The rule %q is wrong: %v", reason, err)
		}
		rules = append(rules, rule{reason, program, verdict("%s", reason)})
	}
	return rules, nil
}

// judge returns the verdict of the first rule that holds. One that cannot be decided refuses, so that odd arguments
// never get a call past it.
func judge(ctx context.Context, rules []rule, call sdk.Call) (sdk.Verdict, error) {
	var args map[string]any
	if err := json.Unmarshal(call.Arguments, &args); err != nil {
		return sdk.Refuse("The arguments cannot be read: %v.", err), nil
	}
	input := variables(call, args)
	for _, r := range rules {
		value, _, err := r.program.ContextEval(ctx, input)
		if err != nil {
			return sdk.Refuse("The rule %q cannot be decided for this call: %v.", r.reason, err), ctx.Err()
		}
		if value.Value() != false {
			return r.verdict, nil
		}
	}
	return sdk.Allow(), nil
}
