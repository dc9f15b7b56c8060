//go:build linux

package main

import (
	"context"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/scripts/internal/loopback"
	"github.com/nexusd/nexusd/scripts/internal/peers/servers"
	"github.com/nexusd/nexusd/scripts/internal/proc"
)

const nodeName = "peers"

// trial asks the servers the same things by each route, and compares the answers.
type trial struct {
	servers  []servers.Server
	requests map[string][]request
	stack    loopback.Stack
	// attached has the entries of the copies that agentlink uses.
	attached             map[string]servers.Entry
	token, readOnlyToken string
	node                 listedNode
	// reference has the first client's direct answers.
	reference map[string]outcome
	// verdicts has, for each server, one verdict per client.
	verdicts map[string][]*verdict
}

// listedNode is the node as "nexusd node list" shows it.
type listedNode struct {
	ID    string
	Tools []string
}

func (t *trial) run(ctx context.Context) error {
	var group proc.Group
	defer group.Close()
	defer t.stack.Stop()
	if err := t.startTunnel(ctx, &group); err != nil {
		return err
	}
	for _, c := range clients() {
		fmt.Fprintf(os.Stderr, "Comparing with the %s client\n", c.name)
		direct, err := t.askDirectly(ctx, c)
		if err != nil {
			return err
		}
		for _, check := range []func(context.Context, client, map[string]outcome) error{
			t.checkServerEndpoints, t.checkFleetEndpoint, t.checkReadOnly,
		} {
			if err := check(ctx, c, direct); err != nil {
				return err
			}
		}
	}
	if err := t.checkTasks(ctx); err != nil {
		return err
	}
	return t.checkOtherClients(ctx)
}

func (t *trial) startTunnel(ctx context.Context, group *proc.Group) (err error) {
	if t.attached, err = servers.Start(ctx, group, t.servers); err != nil {
		return err
	}
	if err := t.stack.Start(ctx, nodeName, t.attached); err != nil {
		return err
	}
	if t.token, err = t.stack.Token(ctx, "full"); err != nil {
		return err
	}
	if t.readOnlyToken, err = t.stack.Token(ctx, "reader", "--read-only"); err != nil {
		return err
	}
	if err := t.stack.AwaitReady(ctx, slices.Collect(maps.Keys(t.attached))...); err != nil {
		return err
	}
	var nodes [1]listedNode
	err = t.stack.Manage(ctx, &nodes, "node", "list")
	t.node = nodes[0]
	return err
}

// askDirectly opens the client's verdicts, and returns the answers that it should get through the tunnel.
func (t *trial) askDirectly(ctx context.Context, c client) (map[string]outcome, error) {
	var group proc.Group // each client gets new copies, because some clients break some servers
	defer group.Close()
	entries, err := servers.Start(ctx, &group, t.servers)
	if err != nil {
		return nil, err
	}
	sessions := map[string]session{}
	for _, server := range t.servers {
		entry := entries[server.Name]
		if server.Transport == servers.BareSSE {
			entry.Type = "sse" // the SDKs leave the fallback to the application
		}
		sessions[server.Name] = session{
			Entry: entry, Requests: t.requests[server.Name], MayHang: slices.Contains(brokenByDiscover, server.Name),
		}
	}
	direct, err := c.run(ctx, sessions)
	if err != nil {
		return nil, err
	}
	for name, s := range sessions {
		v := &verdict{excepted: map[int]bool{}}
		t.verdicts[name] = append(t.verdicts[name], v)
		if failure := direct[name].Failure; failure != "" && s.MayHang && t.reference != nil {
			fmt.Fprintf(os.Stderr, "  It cannot use %s directly: %.200s\n", name, failure)
			v.unusable, direct[name] = true, t.reference[name]
		}
		if err := direct[name].check(s.Requests); err != nil {
			return nil, fmt.Errorf("%s, directly from the %s client: %w", name, c.name, err)
		}
	}
	if t.reference == nil {
		t.reference = direct
	}
	return direct, nil
}

// judge adds a comparison to the server's newest verdict.
func (t *trial) judge(server, where string, requests []request, want []object, got outcome) {
	v := t.verdicts[server][len(t.verdicts[server])-1]
	if len(got.Answers) != len(requests) {
		v.problems = append(v.problems, where+": the session failed: "+got.Failure)
		return
	}
	v.add(exceptions, server, where, compare(requests, want, got.Answers, v.unusable))
}

func (t *trial) atEndpoint(server, token string, requests []request) session {
	return session{Entry: servers.Entry{URL: t.stack.ServerURL(server)}, Token: token, Requests: requests}
}

func (t *trial) checkServerEndpoints(ctx context.Context, c client, direct map[string]outcome) error {
	sessions := map[string]session{}
	for name := range direct {
		sessions[name] = t.atEndpoint(name, t.token, t.requests[name])
	}
	got, err := c.run(ctx, sessions)
	for name, s := range sessions {
		t.judge(name, c.name+" at the server's endpoint", s.Requests, direct[name].Answers, got[name])
	}
	return err
}

// checkFleetEndpoint repeats the tool calls on /mcp.
func (t *trial) checkFleetEndpoint(ctx context.Context, c client, direct map[string]outcome) error {
	const listing = "the merged list"
	endpoint := servers.Entry{URL: t.stack.Endpoint + "/mcp"}
	sessions := map[string]session{listing: {Entry: endpoint, Token: t.token, Requests: []request{list("tools")}}}
	calls, want := map[string][]request{}, map[string][]object{}
	for name := range direct {
		s := session{Entry: endpoint, Token: t.token}
		for i, r := range t.requests[name] {
			if r.Method == "tools/call" {
				s.Requests = append(s.Requests, t.addressed(name, r))
				calls[name], want[name] = append(calls[name], r), append(want[name], direct[name].Answers[i])
			}
		}
		sessions[name] = s
	}
	got, err := c.run(ctx, sessions)
	if err != nil {
		return err
	}
	for name := range direct {
		for i, answer := range got[name].Answers {
			got[name].Answers[i] = rewrite(answer, t.ownURI(name)).(object)
		}
		t.judge(name, c.name+" at /mcp", calls[name], want[name], got[name])
	}
	if err := got[listing].check(sessions[listing].Requests); err != nil {
		return fmt.Errorf("the %s client cannot list the tools of /mcp: %w", c.name, err)
	}
	return nil
}

// ownURI undoes the prefix with which /mcp names a server's resources.
func (t *trial) ownURI(server string) func(scalar any) any {
	return func(scalar any) any {
		if text, ok := scalar.(string); ok {
			return strings.TrimPrefix(text, "nexusd://"+t.node.ID+"/"+server+"/")
		}
		return scalar
	}
}

// addressed returns a call as /mcp takes it.
func (t *trial) addressed(server string, r request) request {
	tool, arguments := r.Params["name"].(string), maps.Clone(r.Params["arguments"].(object))
	arguments["node_id"] = nodeName
	return call(t.listedName(server, tool), arguments)
}

// listedName is a tool's name on /mcp, which has the server if another's tool has the bare name.
func (t *trial) listedName(server, tool string) string {
	if prefixed := server + "_" + tool; slices.Contains(t.node.Tools, prefixed) {
		return prefixed
	}
	return tool
}

// checkReadOnly expects a read-only token to get just the read-only part of the filesystem server.
func (t *trial) checkReadOnly(ctx context.Context, c client, direct map[string]outcome) error {
	const server = "filesystem"
	if _, chosen := direct[server]; !chosen {
		return nil
	}
	asked, answers := t.requests[server], direct[server].Answers
	requests := []request{asked[0], asked[1], failing(asked[2])} // list, read and write
	got, err := c.run(ctx, map[string]session{server: t.atEndpoint(server, t.readOnlyToken, requests)})
	if err != nil {
		return err
	}
	where := c.name + " with a read-only token"
	if err := got[server].check(requests); err != nil {
		return fmt.Errorf("%s: %w", where, err)
	}
	var readOnly []any
	for _, tool := range toolsByName(answers[0]) {
		if hints, _ := tool.(object)["annotations"].(object); hints["readOnlyHint"] == true {
			readOnly = append(readOnly, tool)
		}
	}
	want := []object{{"result": object{"tools": readOnly}}, answers[1]}
	t.judge(server, where, requests[:2], want, outcome{Answers: got[server].Answers[:2]})
	return nil
}

// checkOtherClients expects the HTTP servers that agentlink has been using still to answer a direct client.
func (t *trial) checkOtherClients(ctx context.Context) error {
	sessions := map[string]session{}
	for _, server := range t.servers {
		if server.Transport == servers.HTTP {
			sessions[server.Name] = session{Entry: t.attached[server.Name], Requests: t.requests[server.Name]}
		}
	}
	got, err := clients()[0].run(ctx, sessions)
	for name, s := range sessions {
		t.judge(name, "another client of agentlink's copy", s.Requests, t.reference[name].Answers, got[name])
	}
	return err
}
