// Conformance runs the official MCP suite through a broker and a tunnel, for each era of client
// against each era of server, and with agentlink as an OAuth client. Run it through scripts/conformance, which puts
// the programs next to it.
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
	"maps"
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

	"github.com/nexusd/nexusd/scripts/internal/loopback"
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

func main() { script.Main("conformance", script.Roles{"owner": actAsOwner}, run) }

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
	for _, revision := range []string{modern, legacy} {
		failures = errors.Join(failures, checkAuth(ctx, revision, cmp.Or(*keep, script.Path("reports"))))
	}
	return failures
}

// scenarios are those that a revision requires of a server, and of a client.
type scenarios struct{ Server, Client []string }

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

const nodeName = "fixtures"

// stack is a broker with its defaults, and a node that has the official fixture once for each era.
type stack struct {
	loopback.Stack
	proxy *httptest.Server
}

func (s *stack) start(ctx context.Context) error {
	servers := map[string]any{}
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
	if err := s.AwaitReady(ctx, modern, legacy); err != nil {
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
}
