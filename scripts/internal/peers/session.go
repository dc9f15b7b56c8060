//go:build linux

package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"time"

	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/scripts/internal/peers/servers"
	"github.com/nexusd/nexusd/scripts/internal/proc"
	"github.com/nexusd/nexusd/scripts/internal/script"
)

type object = map[string]any

// plan is a client program's standard input. Its standard output is an outcome for each session, by name.
//
// Each client has its SDK's default settings. It declares elicitation and sampling, and gives fixed answers to both.
type plan struct {
	// Parallel is how many sessions may be open at once.
	Parallel int                `json:"parallel"`
	Sessions map[string]session `json:"sessions"`
}

// session is one connection, and what to send on it, in order.
type session struct {
	Entry    servers.Entry `json:"entry"`
	Token    string        `json:"token"`
	Requests []request     `json:"requests"`
	// MayHang tells the Go client, which has no timeout of its own, not to wait long for the handshake.
	MayHang bool `json:"mayHang"`
	// Legacy has the Go and Python clients speak 2025-11-25, as the TypeScript client does by itself.
	Legacy bool `json:"legacy"`
}

type request struct {
	Method string `json:"method"`
	Params object `json:"params"`
	// fails says that the server must answer with an error, and otherwise it must not.
	fails bool
}

// outcome has an answer for each request, or else the failure that ended the session.
type outcome struct {
	// Each answer has a "result" or an "error", as the SDK handed it over.
	Answers []object `json:"answers"`
	Failure string   `json:"failure"`
}

type client struct {
	name string
	argv []string
}

const goClientRole = "go-client"

// clients lists first the client that can use every server directly.
func clients() []client {
	return []client{
		{"TypeScript", []string{"node", script.Path("js/client.js")}},
		{"Python", []string{script.Path("python/current/bin/python"), script.Path("python/client.py")}},
		{"Go", []string{os.Args[0], goClientRole}},
	}
}

func (c client) run(ctx context.Context, sessions map[string]session) (outcomes map[string]outcome, err error) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Minute)
	defer cancel()
	cmd := proc.Command(ctx, c.argv...)
	cmd.Stdin = bytes.NewReader(mcp.Encode(plan{Parallel: 4, Sessions: sessions}))
	cmd.WaitDelay = 10 * time.Second
	output, err := proc.Output(cmd)
	if err == nil {
		err = json.Unmarshal(output, &outcomes)
	}
	if err != nil {
		return nil, fmt.Errorf("the %s client: %w", c.name, err)
	}
	return outcomes, nil
}

func (r request) String() string {
	for _, key := range []string{"name", "uri"} {
		if subject, ok := r.Params[key].(string); ok {
			return r.Method + " " + subject
		}
	}
	return r.Method
}

func failed(answer object) bool {
	result, _ := answer["result"].(object)
	return result == nil || result["isError"] == true
}

// check fails unless each request was answered, and failed only if it was meant to.
// Without it, a server that is broken on both sides would compare as equal.
func (o outcome) check(requests []request) error {
	if len(o.Answers) != len(requests) {
		return fmt.Errorf("%d of %d requests were answered: %s", len(o.Answers), len(requests), o.Failure)
	}
	for i, r := range requests {
		if failed(o.Answers[i]) != r.fails {
			return fmt.Errorf("%s should fail: %t, but got %s", r, r.fails, show(o.Answers[i]))
		}
	}
	return nil
}
