package cli

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/mcp"
)

// MaxValueInput is more than the broker takes, so that it refuses what is cut here.
const MaxValueInput = 1 << 20

func mcpEnvCommand(client *api.Client) *cobra.Command {
	set := &cobra.Command{
		Use: "set NODE SERVER NAME", Short: "Set a variable to what standard input holds",
		Example: "  nexusd mcp env set laptop wiki WIKI_AUTH < key.txt",
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) != 3 || strings.Contains(args[2], "=") {
				return fmt.Errorf("the value comes from standard input, never from the command line; usage: %s",
					cmd.UseLine())
			}
			if err := mcpconfig.CheckVariable(args[2]); err != nil {
				return err
			}
			value, err := ReadValue(cmd)
			if err != nil {
				return err
			}
			return runtimeRequest{
				method: http.MethodPut, path: []string{"mcp", args[1], "env", args[2]},
				body: api.Variable{Value: &value}, print: saying("Set %s for %q.", args[2], args[1]),
			}.run(cmd, client, args[0])
		},
	}
	return group("env", "Set, unset and list a server's variables; no value is ever read back", set,
		runtimeCommand(client, "list NODE SERVER",
			"List the names of a server's variables", func(args []string) runtimeRequest {
				return runtimeRequest{
					method: http.MethodGet, path: []string{"mcp", args[0], "env"}, list: "items", print: printVariables,
				}
			}),
		runtimeCommand(client, "unset NODE SERVER NAME", "Remove a variable", func(args []string) runtimeRequest {
			return runtimeRequest{method: http.MethodDelete, path: []string{"mcp", args[0], "env", args[1]},
				print: func(w io.Writer, answer mcp.Object) {
					fmt.Fprintf(w, map[bool]string{
						true: "Unset %s for %q.\n", false: "%s was not set for %q.\n",
					}[answer.Flag("removed")], args[1], args[0])
				}}
		}),
	)
}

var ErrNoValue = errors.New("standard input holds no value; for an empty one, pipe in an empty line")

func ReadValue(cmd *cobra.Command) (string, error) {
	var data []byte
	var err error
	if term.IsTerminal(int(os.Stdin.Fd())) {
		data, err = askHidden(cmd, "Value: ")
	} else {
		data, err = ReadText(io.LimitReader(cmd.InOrStdin(), MaxValueInput))
	}
	// More often than a wish for an empty value, this is a pipe whose first command failed.
	if err == nil && len(data) == 0 {
		err = ErrNoValue
	}
	return bareValue(cmd.ErrOrStderr(), string(data)), err
}

// bareValue drops the last line end, and the blank lines around a value of one line.
// Spaces may be part of a password, so they stay, with a warning: nobody sees a secret again.
func bareValue(warnings io.Writer, text string) string {
	lines := slices.DeleteFunc(slices.Collect(strings.Lines(text)), func(line string) bool {
		return strings.TrimSpace(line) == ""
	})
	if len(lines) == 1 {
		text = lines[0]
	}
	text = strings.TrimSuffix(strings.TrimSuffix(text, "\n"), "\r")
	if len(lines) == 1 && text != strings.TrimSpace(text) {
		fmt.Fprintln(warnings,
			"The value begins or ends with white space, which is kept. If that is a slip, set it again.")
	}
	return text
}

func printVariables(w io.Writer, answer mcp.Object) {
	printRows(w, answer.Array("items"), "The server has no variables.",
		[]string{"NAME", "STATE"}, func(item mcp.Object) []string {
			return []string{item.Text("key"), map[bool]string{true: "set", false: "not set"}[item.Flag("configured")]}
		})
}
