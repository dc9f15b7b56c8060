package cli

import (
	"errors"
	"time"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
)

func guardCommand() *cobra.Command {
	return cliutil.Group("guard", "See and order the plugins' guards, which judge calls", guardEditCommand(),
		Command("list", "List the guards in the order in which they run", listGuards, printGuards),
		Command("order GUARD...", "Make these guards run first, in this order", orderGuards, printGuards))
}

func listGuards(c *Context) ([]pluginhost.GuardInfo, error) {
	list, err := api.ListGuards.Call(c, c.Client)
	return list.Guards, err
}

func orderGuards(c *Context) ([]pluginhost.GuardInfo, error) {
	list, err := api.OrderGuards.Send(c, c.Client, api.GuardOrder{Order: c.Args})
	return list.Guards, err
}

func printGuards(c *Context, guards []pluginhost.GuardInfo) {
	header := []string{"GUARD", "RUNS", "WATCHES", "TIMEOUT", "ON FAILURE"}
	PrintList(c, guards, "No plugin has a guard.", header, func(g pluginhost.GuardInfo) []string {
		runs := g.Hooks()
		if !g.Enabled {
			runs = "never (disabled)"
		}
		return []string{g.Name, runs, g.Watches(), g.Timeout().String(), g.OnFailure}
	})
	for _, g := range guards {
		if failure := g.LastFailure; failure != nil {
			c.Printf("\n%s last failed at %s: %s\n", g.Name, LocalTime(failure.Time), cliutil.OneLine(failure.Cause))
		}
	}
}

func guardEditCommand() *cobra.Command {
	var onFailure string
	var timeout time.Duration
	const short = "Change how long a guard may take, or what happens if it is down or late"
	cmd := Command("edit GUARD", short, func(c *Context) (pluginhost.GuardInfo, error) {
		var change pluginhost.GuardChange
		if c.Cmd.Flags().Changed("on-failure") {
			change.OnFailure = &onFailure
		}
		if c.Cmd.Flags().Changed("timeout") {
			change.TimeoutMS = new(timeout.Milliseconds())
		}
		if change == (pluginhost.GuardChange{}) {
			return pluginhost.GuardInfo{}, errors.New("nothing to change; give --on-failure or --timeout")
		}
		return api.EditGuard.Send(c, c.Client, change, c.Args[0])
	}, func(c *Context, g pluginhost.GuardInfo) { printGuards(c, []pluginhost.GuardInfo{g}) })
	cmd.Flags().StringVar(&onFailure, "on-failure", "",
		"`refuse` calls while the guard is down or late, as at first, or allow them unchecked")
	cmd.Flags().DurationVar(&timeout, "timeout", 0, "how long the guard has for each verdict; 5s at first")
	return cmd
}
