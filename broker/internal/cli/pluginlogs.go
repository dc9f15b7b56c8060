package cli

import (
	"net/url"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/mcp"
)

func pluginLogsCommand() *cobra.Command {
	var limit int
	var follow bool
	const short = "Follow a plugin's output, through restarts and upgrades; with --json, one object on each line"
	cmd := Action("logs PLUGIN", short, func(c *Context) error {
		query := url.Values{"limit": {strconv.Itoa(limit)}}
		for {
			page, err := api.GetPluginLog.WithQuery(query).Call(c, c.Client, c.Args...)
			if err != nil && c.Err() == nil {
				return err
			}
			if page.Skipped > 0 && query.Has("after") {
				c.Cmd.PrintErrf("(%d lines came too fast, and are left out)\n", page.Skipped)
			}
			for _, line := range page.Lines {
				printLogLine(c, line)
			}
			if !follow || !clock.Sleep(c, followInterval) {
				return nil
			}
			query.Set("after", strconv.FormatInt(page.Cursor, 10))
			query.Set("limit", strconv.Itoa(pluginhost.MaxLogLines))
		}
	})
	cmd.Example = "  nexusd plugin logs hello\n  nexusd plugin logs hello --follow=false --limit 1000"
	cmd.Flags().IntVar(&limit, "limit", 100, "how many earlier lines to show")
	cmd.Flags().BoolVarP(&follow, "follow", "f", true, "go on to show new lines, until Ctrl-C")
	return cmd
}

func printLogLine(c *Context, line pluginhost.LogLine) {
	if cliutil.WantsJSON(c.Cmd) {
		c.Printf("%s\n", mcp.Encode(line))
		return
	}
	message := line.Message()
	indent := len(message) - len(strings.TrimLeft(message, " ")) // as in a traceback
	c.Printf("%s %-5s %s%s\n", LocalTime(line.Time), line.Level, message[:indent], cliutil.OneLine(message))
}
