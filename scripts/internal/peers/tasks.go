//go:build linux

package main

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"time"

	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/scripts/internal/proc"
	"github.com/nexusd/nexusd/scripts/internal/script"
)

// tasksPlan is the standard input of js/tasks.js.
type tasksPlan struct {
	URL        string `json:"url"`
	Token      string `json:"token"`
	OtherToken string `json:"otherToken"`
	// Names has the endpoint's name for each of taskTools, if that is not the server's own.
	Names map[string]string `json:"names,omitempty"`
}

// taskTools are those that js/tasks.js calls.
var taskTools = []string{
	"echo", "trigger-elicitation-request", "trigger-long-running-operation", "simulate-research-query",
}

// checkTasks has the TypeScript client use the tasks of revision 2025-11-25, on both kinds of endpoint.
func (t *trial) checkTasks(ctx context.Context) error {
	const server = "everything"
	if _, chosen := t.attached[server]; !chosen {
		return nil
	}
	fmt.Fprintln(os.Stderr, "Running tasks with the TypeScript client")
	other, err := t.stack.Token(ctx, "other")
	if err != nil {
		return err
	}
	onFleet := tasksPlan{URL: t.stack.Endpoint + "/mcp", Token: t.token, OtherToken: other, Names: map[string]string{}}
	for _, tool := range taskTools {
		onFleet.Names[tool] = t.listedName(server, tool)
		// The list has no room for every tool, and the client makes tasks only of those that it has seen.
		if err := t.stack.Manage(ctx, new(any), "tool", "feature", onFleet.Names[tool]); err != nil {
			return err
		}
	}
	ctx, cancel := context.WithTimeout(ctx, 5*time.Minute)
	defer cancel()
	for _, plan := range []tasksPlan{{URL: t.stack.ServerURL(server), Token: t.token, OtherToken: other}, onFleet} {
		cmd := proc.Command(ctx, "node", script.Path("js/tasks.js"))
		cmd.Stdin = bytes.NewReader(mcp.Encode(plan))
		if _, err := proc.Output(cmd); err != nil {
			return fmt.Errorf("tasks at %s: %w", plan.URL, err)
		}
	}
	return nil
}
