// Conformance runs the official MCP suite through a broker and a tunnel, for each era of client
// against each era of server. Run it through scripts/conformance, which puts the programs next to it.
package main

import (
	"cmp"
	"context"
	_ "embed"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/nexusd/nexusd/scripts/internal/script"
)

const (
	modern = "2026-07-28"
	legacy = "2025-11-25"
)

// expectedFailures is by the client's era, for a server of the other: each scenario:check, with its reason.
//
//go:embed expected-failures.yaml
var expectedFailures []byte

var summaryLine = regexp.MustCompile(`(?m)^([✓✗]) (\S+): (\d+) passed, \d+ failed`)

func main() { script.Main("conformance", nil, run) }

func run(ctx context.Context, _ []string) (failures error) {
	keep := flag.String("output", "", "`folder` for the suite's own report of each check")
	flag.Parse()
	var expected map[string]map[string]string
	if err := yaml.Unmarshal(expectedFailures, &expected); err != nil {
		return err
	}
	s := &stack{}
	defer s.stop()
	if err := s.start(ctx); err != nil {
		return err
	}
	for _, pairing := range [][2]string{{modern, modern}, {legacy, legacy}, {modern, legacy}, {legacy, modern}} {
		client, server := pairing[0], pairing[1]
		url := s.proxy.URL + "/nodes/" + nodeName + "/" + server + "/mcp"
		reports := filepath.Join(cmp.Or(*keep, script.Path("reports")), client+"-to-"+server)
		suite := exec.CommandContext(ctx, "node", script.Path("node_modules/.bin/conformance"),
			"server", "--requirements", client, "--url", url, "--output-dir", reports)
		output, _ := suite.CombinedOutput() // checkResults reads how it went
		var allowed map[string]string
		if client != server {
			allowed = expected[client]
		}
		failures = errors.Join(failures, checkResults(client, server, string(output), reports, allowed))
	}
	return failures
}

// checkResults demands that each scenario that the revision requires has passed,
// but for exactly the checks that are expected to fail.
func checkResults(client, server, output, reports string, expected map[string]string) (failures error) {
	var required struct{ Server []string }
	requirements := script.Path("node_modules/@modelcontextprotocol/conformance/requirements")
	text, err := os.ReadFile(filepath.Join(requirements, client+".yaml"))
	if err := errors.Join(err, yaml.Unmarshal(text, &required)); err != nil || len(required.Server) == 0 {
		return errors.Join(errors.New("cannot read the suite's required scenarios"), err)
	}
	passed := map[string]bool{}
	for _, line := range summaryLine.FindAllStringSubmatch(output, -1) {
		passed[line[2]] = line[1] == "✓" && line[3] != "0"
	}
	failed := map[string]bool{}
	score := len(required.Server)
	for _, scenario := range required.Server {
		if !passed[scenario] {
			score--
			for _, check := range failedChecks(reports, scenario) {
				failed[scenario+":"+check] = true
			}
		}
	}
	fmt.Printf("client %s, server %s: %d of %d\n", client, server, score, len(required.Server))
	for _, check := range slices.Sorted(maps.Keys(failed)) {
		fmt.Printf("  %s: %s\n", check, strings.TrimSpace(expected[check]))
		if expected[check] == "" {
			failures = errors.Join(failures,
				fmt.Errorf("%s did not pass for a client of %s and a server of %s; --output keeps the details", check,
					client, server))
		}
	}
	for check := range expected {
		if !failed[check] {
			failures = errors.Join(failures,
				fmt.Errorf("%s is expected to fail for a client of %s, but did not", check, client))
		}
	}
	return failures
}

// failedChecks reads the last report of a scenario that did not pass. It names at least one.
func failedChecks(reports, scenario string) (ids []string) {
	var checks []struct{ ID, Status string }
	runs, _ := filepath.Glob(filepath.Join(reports, "server-"+scenario+"-????-??-??T*", "checks.json"))
	if len(runs) > 0 {
		text, err := os.ReadFile(runs[len(runs)-1])
		if errors.Join(err, json.Unmarshal(text, &checks)) != nil {
			return []string{"(an unreadable report)"}
		}
	}
	for _, check := range checks {
		if check.Status == "FAILURE" {
			ids = append(ids, check.ID)
		}
	}
	if len(ids) == 0 {
		return []string{"(no check ran)"}
	}
	return ids
}
