package cli

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/mcp"
)

func callCommand(client *api.Client) *cobra.Command {
	return &cobra.Command{
		Use:   "call TOOL [JSON]",
		Short: "Call a tool as the owner; a JSON of - is read from standard input",
		Example: `  nexusd call agentdock_context
  nexusd call list_dir '{"node_id": "laptop"}'`,
		Args: cliutil.Args(1, 2),
		RunE: func(cmd *cobra.Command, args []string) error {
			arguments, err := readArguments(cmd.InOrStdin(), args[1:])
			if err != nil {
				return err
			}
			var raw mcp.Raw
			if err := client.Do(cmd.Context(), http.MethodPost, "/v1/tools/"+url.PathEscape(args[0])+"/call", arguments, &raw); err != nil {
				return err
			}
			result := mcp.AsObject(raw)
			if err := cliutil.Print(cmd, raw, func(w io.Writer) { printResult(w, result) }); err != nil || !result.Flag("isError") {
				return err
			}
			return cliutil.ErrReported
		},
	}
}

func readArguments(stdin io.Reader, args []string) (arguments mcp.Raw, err error) {
	switch {
	case len(args) == 0:
		return mcp.Raw("{}"), nil
	case args[0] == "-":
		arguments, err = ReadText(stdin)
	default:
		arguments = mcp.Raw(args[0])
	}
	if err == nil {
		_, err = mcp.ParseObject(arguments)
	}
	if err != nil {
		return nil, fmt.Errorf(`the arguments must be a JSON object such as '{"node_id": "laptop"}': %w`, err)
	}
	return arguments, nil
}

func ReadText(stdin io.Reader) ([]byte, error) {
	return io.ReadAll(transform.NewReader(stdin, unicode.BOMOverride(transform.Nop)))
}

func printResult(w io.Writer, result mcp.Object) {
	blocks := result.Array("content")
	if data := result.Get("structuredContent"); len(blocks) == 0 && data != nil {
		blocks = append(blocks, mcp.TextBlock(string(data)))
	}
	for _, raw := range blocks {
		block := mcp.AsObject(raw)
		text := block.Text("text")
		var indented bytes.Buffer
		if kind := block.Text("type"); kind != "text" {
			text = fmt.Sprintf("[%s content; --json shows it]", kind)
		} else if text == string(result.Get("structuredContent")) &&
			json.Indent(&indented, []byte(text), "", "  ") == nil {
			text = indented.String()
		}
		fmt.Fprintln(w, strings.TrimSuffix(cliutil.Printable(text), "\n"))
	}
}
