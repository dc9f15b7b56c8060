package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/nexusd/nexusd/scripts/internal/loopback"
	"github.com/nexusd/nexusd/scripts/internal/script"
)

// checkAuth runs a revision's scored auth scenarios, in which agentlink is the client. It replaces the node's servers.
func checkAuth(ctx context.Context, revision, reports string) (failures error) {
	required, err := requirements(revision)
	if err != nil {
		return err
	}
	var passed, total int
	for _, scenario := range required.Client {
		if !strings.HasPrefix(scenario, "auth/") {
			continue
		}
		total++
		suite := exec.CommandContext(ctx, "node", script.Path("node_modules/.bin/conformance"), "client",
			"--scenario", scenario, "--spec-version", revision, "--command", os.Args[0]+" owner",
			"--output-dir", filepath.Join(reports, "auth-"+revision))
		// The suite also fails a scenario for a warning.
		if output, err := suite.CombinedOutput(); err != nil || !strings.Contains(string(output), "OVERALL: PASSED") {
			failures = errors.Join(failures, fmt.Errorf("%s did not pass for %s:\n%s", scenario, revision, output))
		} else {
			passed++
		}
	}
	fmt.Printf("agentlink as an OAuth client of %s: %d of %d\n", revision, passed, total)
	if total == 0 {
		return errors.New("the suite has no auth scenarios")
	}
	return failures
}

// maxSignIns is how often the owner is willing to sign in to one server. agentlink never begins a sign-in by itself.
const maxSignIns = 3

// actAsOwner is what the suite starts. It adds the suite's server to the running node's config file,
// and then does what a person would: call a tool, and sign in whenever the server's state asks for that.
func actAsOwner(args []string) error {
	ctx := context.Background()
	var given struct {
		ID     string `json:"client_id"`
		Secret string `json:"client_secret"`
	}
	_ = json.Unmarshal([]byte(os.Getenv("MCP_CONFORMANCE_CONTEXT")), &given) // most scenarios give none
	o := owner{server: fmt.Sprint("scenario-", os.Getpid())}
	err := o.Configure(map[string]any{o.server: map[string]any{"url": args[len(args)-1], "oauth": map[string]string{
		"clientId": given.ID, "clientSecret": given.Secret,
		"clientMetadataUrl": "https://conformance-test.local/client-metadata.json", // which nobody fetches
	}}})
	for signIns := 0; err == nil; signIns++ {
		var status string
		if status, err = o.awaitStart(ctx); err != nil || status == "ready" && o.callTool(ctx) == nil {
			break
		}
		if signIns == maxSignIns {
			return fmt.Errorf("the server is still %s after %d sign-ins", status, signIns)
		}
		err = o.signIn(ctx)
	}
	return err
}

type owner struct {
	loopback.Stack
	server string
}

func (o owner) awaitStart(ctx context.Context) (string, error) {
	var answer struct{ Server struct{ Status string } }
	err := loopback.Await(ctx, func() error {
		err := o.Manage(ctx, &answer, "mcp", "inspect", nodeName, o.server)
		if err == nil && answer.Server.Status == "starting" {
			err = errors.New("the server is still starting")
		}
		return err
	})
	return answer.Server.Status, err
}

func (o owner) callTool(ctx context.Context) error {
	var listed struct{ Tools []struct{ Name string } }
	if err := o.Manage(ctx, &listed, "mcp", "refresh", nodeName, o.server); err != nil || len(listed.Tools) == 0 {
		return err
	}
	return o.Manage(ctx, new(json.RawMessage), "call", listed.Tools[0].Name, `{"node_id":"`+nodeName+`"}`)
}

// signIn follows the provider's redirect to the broker, as a browser would.
func (o owner) signIn(ctx context.Context) error {
	var begun struct {
		URL string `json:"authorization_url"`
	}
	if err := o.Manage(ctx, &begun, "mcp", "authorize", nodeName, o.server); err != nil {
		return err
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, begun.URL, nil)
	if err != nil {
		return err
	}
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	page, err := io.ReadAll(resp.Body)
	if resp.StatusCode != http.StatusOK {
		return fmt.Errorf("the browser shows: %s", page)
	}
	return err
}
