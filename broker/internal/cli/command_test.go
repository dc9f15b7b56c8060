package cli

import (
	"errors"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

// execute runs cmd on a data directory that has no broker.
func execute(t *testing.T, cmd *cobra.Command, args ...string) (string, error) {
	root := &cobra.Command{SilenceErrors: true, SilenceUsage: true}
	t.Setenv("HOME", t.TempDir())
	t.Setenv("XDG_CONFIG_HOME", "")
	addTargetFlags(root, t.TempDir())
	cliutil.AddJSONFlag(root)
	root.AddCommand(cmd)
	var out strings.Builder
	root.SetOut(&out)
	root.SetArgs(append([]string{cmd.Name()}, args...))
	err := root.ExecuteContext(t.Context())
	return out.String(), err
}

func TestTheUsageLineSetsTheNumberOfArguments(t *testing.T) {
	// Each mark says whether 0, 1, 2, 3 and 4 arguments are accepted.
	for use, marks := range map[string]string{
		"list":                       "+----",
		"rename NODE NAME":           "--+--",
		"call TOOL [JSON]":           "-++--",
		"tag NODE TAG...":            "--+++",
		"allow NODE [PERMISSION...]": "-++++",

		"add NODE SERVER [flags] [-- COMMAND ARGS...]": "--+++",
	} {
		cmd := Action(use, "", nil)
		for n, mark := range marks {
			if err := cmd.ValidateArgs(make([]string, n)); (err == nil) != (mark == '+') {
				t.Errorf("%q with %d arguments: %v", use, n, err)
			}
		}
	}
}

func TestACommandPrintsTextOrJSON(t *testing.T) {
	fetch := func(c *Context) ([]string, error) { return c.Args, nil }
	text := func(c *Context, items []string) {
		PrintList(c, items, "None.", []string{"ITEM", "NOTE"}, func(item string) []string { return []string{item, ""} })
	}
	for want, args := range map[string][]string{
		"None.\n":                        nil,
		"ITEM    NOTE\na\ufffd[m b  -\n": {"a\x1b[m\nb"},
		"[\n  \"<a>\"\n]\n":              {"--json", "<a>"},
	} {
		if got, err := execute(t, Command("show [ITEM]", "", fetch, text), args...); got != want || err != nil {
			t.Errorf("%q gives %q, %v; want %q", args, got, err, want)
		}
	}
}

func TestAFailedFetchPrintsNothing(t *testing.T) {
	if got, err := execute(t, nodeCommand(), "list", "--json"); got != "" || !errors.Is(err, api.ErrNoBroker) {
		t.Errorf("got %q, %v", got, err)
	}
}

func TestOnlyAPathMayHoldSlashes(t *testing.T) {
	fetch := func(*Context) (mcp.Raw, error) { return mcp.Raw("{}"), nil }
	for args, valid := range map[string]bool{"a b/c": true, "a/b c": false, "a b/../c": false, "a b//c": false} {
		cmd := runtimeCommand("file NODE SKILL PATH", "", fetch, messageView("%s"))
		_, err := execute(t, cmd, strings.Fields("node "+args)...)
		if valid && err != nil || !valid && !fault.Is(err, fault.InvalidArgument) {
			t.Errorf("%s: %v", args, err)
		}
	}
}

func TestASecretOnTheCommandLineIsRefusedAndNotRepeated(t *testing.T) {
	for _, args := range []string{"KEY=hunter2", "KEY hunter2"} {
		_, err := execute(t, mcpEnvCommand(), strings.Fields("set node server "+args)...)
		if err == nil || !strings.Contains(err.Error(), "standard input") || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: %v", args, err)
		}
	}
}
