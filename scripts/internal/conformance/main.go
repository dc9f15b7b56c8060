// Conformance runs the official MCP suite through a broker and a tunnel, for each era of client
// against each era of server, for the tasks extension, and with agentlink as an OAuth client. Run it through
// scripts/conformance, which puts the programs next to it.
package main

import (
	"bytes"
	"cmp"
	"context"
	_ "embed"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/nexusd/nexusd/internal/tasktest"
	"github.com/nexusd/nexusd/scripts/internal/loopback"
	"github.com/nexusd/nexusd/scripts/internal/script"
)

const (
	modern = "2026-07-28"
	legacy = "2025-11-25"
)

// expectedFailures has each scenario:check with its reason, under "tasks" or the era of a client whose server is of
// the other.
//
//go:embed expected-failures.yaml
var expectedFailures []byte

var summaryLine = regexp.MustCompile(`(?m)^([✓✗]) (\S+): (\d+) passed, \d+ failed`)

func main() { script.Main("conformance", script.Roles{"owner": actAsOwner}, run) }

func run(ctx context.Context, _ []string) (failures error) {
	keep := flag.String("output", "", "`folder` for the suite's own report of each check")
	s := &stack{}
	flag.BoolVar(&s.Cluster, "cluster", false, "go through three brokers behind HAProxy, which needs PostgreSQL too")
	flag.Parse()
	var expected map[string]map[string]string
	if err := yaml.Unmarshal(expectedFailures, &expected); err != nil {
		return err
	}
	defer s.stop()
	if err := s.start(ctx); err != nil {
		return err
	}
	allReports := cmp.Or(*keep, script.Path("reports"))
	for _, pairing := range [][2]string{{modern, modern}, {legacy, legacy}, {modern, legacy}, {legacy, modern}} {
		client, server := pairing[0], pairing[1]
		reports := filepath.Join(allReports, client+"-to-"+server)
		suite := exec.CommandContext(ctx, "node", script.Path("node_modules/.bin/conformance"),
			"server", "--requirements", client, "--url", s.serverURL(server), "--output-dir", reports)
		output, _ := suite.CombinedOutput() // checkResults reads how it went
		var allowed map[string]string
		if client != server {
			allowed = expected[client]
		}
		failures = errors.Join(failures, checkResults(client, server, string(output), reports, allowed))
	}
	failures = errors.Join(failures, s.checkTasks(ctx, allReports, expected["tasks"]))
	if s.Cluster { // the rest is about the node, and has a broker of its own
		return failures
	}
	for _, revision := range []string{modern, legacy} {
		failures = errors.Join(failures, checkAuth(ctx, revision, allReports))
	}
	return failures
}

// scenarios are those that a revision requires of a server and of a client, and those that it only lists.
type scenarios struct {
	Server, Client []string
	NotScored      []struct{ Scenario string } `yaml:"not_scored"`
}

func requirements(revision string) (required scenarios, err error) {
	folder := script.Path("node_modules/@modelcontextprotocol/conformance/requirements")
	text, err := os.ReadFile(filepath.Join(folder, revision+".yaml"))
	if err := errors.Join(err, yaml.Unmarshal(text, &required)); err != nil || len(required.Server) == 0 {
		return required, errors.Join(errors.New("cannot read the suite's required scenarios"), err)
	}
	return required, nil
}

// checkResults demands that each scenario that the revision requires has passed,
// but for exactly the checks that are expected to fail.
func checkResults(client, server, output, reports string, expected map[string]string) (failures error) {
	required, err := requirements(client)
	if err != nil {
		return err
	}
	passed := map[string]bool{}
	for _, line := range summaryLine.FindAllStringSubmatch(output, -1) {
		passed[line[2]] = line[1] == "✓" && line[3] != "0"
	}
	var failed []string
	score := len(required.Server)
	for _, scenario := range required.Server {
		if !passed[scenario] {
			score--
			failed = append(failed, failedChecks(reports, scenario)...)
		}
	}
	pairing := fmt.Sprintf("client %s, server %s", client, server)
	fmt.Printf("%s: %d of %d\n", pairing, score, len(required.Server))
	return checkFailures(pairing, failed, expected)
}

// checkFailures prints the checks that have failed, and demands that they are exactly the expected ones.
func checkFailures(what string, failed []string, expected map[string]string) (failures error) {
	slices.Sort(failed)
	failed = slices.Compact(failed)
	for _, check := range failed {
		fmt.Printf("  %s: %s\n", check, strings.TrimSpace(expected[check]))
		if expected[check] == "" {
			failures = errors.Join(failures, fmt.Errorf("%s: %s did not pass; --output keeps the details", what, check))
		}
	}
	for check := range expected {
		if !slices.Contains(failed, check) {
			failures = errors.Join(failures, fmt.Errorf("%s: %s is expected to fail, but did not", what, check))
		}
	}
	return failures
}

// checksByStatus reads the ids in a scenario's last report. It is empty if there is none that can be read.
func checksByStatus(reports, scenario string) map[string][]string {
	var checks []struct{ ID, Status string }
	runs, _ := filepath.Glob(filepath.Join(reports, "server-"+scenario+"-????-??-??T*", "checks.json"))
	if len(runs) > 0 {
		text, err := os.ReadFile(runs[len(runs)-1])
		if errors.Join(err, json.Unmarshal(text, &checks)) != nil {
			return nil
		}
	}
	ids := map[string][]string{}
	for _, check := range checks {
		ids[check.Status] = append(ids[check.Status], check.ID)
	}
	return ids
}

// failedChecks is for a scenario that did not pass. It names at least one scenario:check.
func failedChecks(reports, scenario string) (names []string) {
	for _, id := range checksByStatus(reports, scenario)["FAILURE"] {
		names = append(names, scenario+":"+id)
	}
	if len(names) == 0 {
		return []string{scenario + ":(no check reported)"}
	}
	return names
}

const nodeName = "fixtures"

// stack is a broker with its defaults, and a node that has the official fixture once for each era, and ours for
// tasks.
type stack struct {
	loopback.Stack
	proxy, tasks *httptest.Server
	taskFixture  tasktest.Server
}

func (s *stack) serverURL(server string) string {
	return s.proxy.URL + "/nodes/" + nodeName + "/" + server + "/mcp"
}

func (s *stack) start(ctx context.Context) error {
	s.tasks = httptest.NewServer(&s.taskFixture)
	servers := map[string]any{tasksServer: map[string]string{"url": s.tasks.URL}}
	for _, era := range []string{modern, legacy} {
		address, err := loopback.FreeAddress()
		if err != nil {
			return err
		}
		servers[era] = map[string]string{"url": "http://" + address + "/mcp"}
		stateless := fmt.Sprint("-stateless=", era == modern)
		if err := s.Launch(ctx, "everything-server", "-http", address, stateless); err != nil {
			return err
		}
	}
	if err := s.Start(ctx, nodeName, servers); err != nil {
		return err
	}
	if err := s.AwaitReady(ctx, modern, legacy, tasksServer); err != nil {
		return err
	}
	return s.startProxy(ctx)
}

// startProxy adds the bearer token, which the suite cannot send, and changes nothing else.
func (s *stack) startProxy(ctx context.Context) error {
	token, err := s.Token(ctx, "conformance")
	if err != nil {
		return err
	}
	broker, err := url.Parse(s.Endpoint)
	if err != nil {
		return err
	}
	s.proxy = httptest.NewServer(&httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) {
			r.SetURL(broker)
			r.Out.Host = r.In.Host
			// net/http closes the request's body when the response starts, which could cut the stream short.
			if body, err := io.ReadAll(r.In.Body); err == nil && len(body) > 0 {
				r.Out.Body = io.NopCloser(bytes.NewReader(body))
			}
			r.Out.Header.Set("Authorization", "Bearer "+token)
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, _ error) { w.WriteHeader(http.StatusBadGateway) },
	})
	return nil
}

func (s *stack) stop() {
	if s.proxy != nil {
		s.proxy.CloseClientConnections()
		s.proxy.Close()
	}
	s.Stop()
	s.tasks.Close()
	s.taskFixture.Close()
}
