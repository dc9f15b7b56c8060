package main

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/scripts/internal/script"
)

// tasksServer names the node's server that has the tools of the suite's tasks scenarios.
const tasksServer = "tasks"

// checkTasks runs the scenarios of the tasks extension: directly, which checks the fixture, and through the broker.
func (s *stack) checkTasks(ctx context.Context, reports string, expected map[string]string) (failures error) {
	listed, err := requirements(modern)
	if err != nil {
		return err
	}
	var scenarios []string
	for _, unscored := range listed.NotScored {
		if strings.HasPrefix(unscored.Scenario, "tasks-") {
			scenarios = append(scenarios, unscored.Scenario)
		}
	}
	if len(scenarios) == 0 {
		return errors.New("the suite has no tasks scenarios")
	}
	for _, route := range []struct {
		name, url string
		expected  map[string]string
	}{
		{"direct", s.tasks.URL, nil},
		{"server-endpoint", s.serverURL(tasksServer), expected},
		{"fleet-endpoint", s.proxy.URL + "/mcp", expected},
	} {
		folder := filepath.Join(reports, "tasks-"+route.name)
		var failed []string
		passed, skipped := 0, 0
		for _, scenario := range scenarios {
			// An extension belongs to no revision, so the suite must be forced to speak one.
			suite := exec.CommandContext(ctx, "node", script.Path("node_modules/.bin/conformance"), "server",
				"--scenario", scenario, "--spec-version", modern, "--force", "--url", route.url, "--output-dir", folder)
			err := suite.Run()
			statuses := checksByStatus(folder, scenario)
			switch {
			case err == nil && len(statuses["SUCCESS"]) > 0 && len(statuses["FAILURE"]) == 0:
				passed++
			case scenario == neverRun && slices.Equal(statuses["SKIPPED"], []string{scenario}):
				skipped++
			default:
				failed = append(failed, failedChecks(folder, scenario)...)
			}
		}
		fmt.Printf("tasks, %s: %d of %d; the suite skips %d more\n",
			route.name, passed, len(scenarios)-skipped, skipped)
		failures = errors.Join(failures, checkFailures("tasks, "+route.name, failed, route.expected))
	}
	return failures
}

// neverRun is a scenario that the suite has yet to write.
const neverRun = "tasks-status-notifications"
