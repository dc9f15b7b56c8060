package cli

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/mcp"
)

func callCommand() *cobra.Command {
	const short = "Call a tool with your own rights; a JSON of - is read from standard input"
	cmd := Action("call TOOL [JSON]", short, func(c *Context) error {
		arguments, err := readArguments(c.Cmd.InOrStdin(), c.Args[1:])
		if err != nil {
			return err
		}
		stop := announceHeldCalls(c)
		raw, err := c.Client.CallTool(c, c.Args[0], arguments)
		stop()
		if err != nil {
			return err
		}
		result := mcp.AsObject(raw)
		return cmp.Or(c.Print(raw, func() { printResult(c, result) }), FailIf(result.Flag("isError")))
	})
	cmd.Example = "  nexusd call agentdock_context\n" + `  nexusd call list_dir '{"node_id": "laptop"}'`
	return cmd
}

func readArguments(stdin io.Reader, args []string) (arguments mcp.Raw, err error) {
	switch {
	case len(args) == 0:
		return mcp.Raw("{}"), nil
	case args[0] == "-":
		arguments, err = readText(stdin)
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

func printResult(c *Context, result mcp.Object) {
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
		c.Println(strings.TrimSuffix(cliutil.Printable(text), "\n"))
	}
}
