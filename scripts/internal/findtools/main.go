//go:build linux

// Findtools measures how often fleet_tools finds the right one of the real servers' tools for a request in everyday
// words. Run it through scripts/find-tools, which puts the programs next to it.
package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"

	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/scripts/internal/client"
	"github.com/nexusd/nexusd/scripts/internal/loopback"
	"github.com/nexusd/nexusd/scripts/internal/peers/servers"
	"github.com/nexusd/nexusd/scripts/internal/proc"
	"github.com/nexusd/nexusd/scripts/internal/script"
)

// shortlist is how many results a model is taken to read.
const shortlist = 5

// published are the servers that people use. The others of scripts/peers exist to test an SDK or a transport.
var published = []string{
	"filesystem", "memory", "everything", "playwright", "git", "time", "fetch", "sqlite", "markitdown",
}

func main() { script.Main("find-tools", nil, run) }

func run(ctx context.Context, _ []string) error {
	showMisses := flag.Bool("misses", false, "print the misses of every set but the untuned ones")
	flag.Parse()
	sets := ownSets()
	for _, path := range flag.Args() {
		text, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		sets = append(sets, set{name: path, text: string(text)})
	}

	var stack loopback.Stack
	var group proc.Group
	defer group.Close()
	defer stack.Stop()
	broker, err := start(ctx, &stack, &group)
	if err != nil {
		return err
	}
	all, err := broker.allTools(ctx)
	if err != nil {
		return err
	}
	fmt.Printf("%d tools\n\n| Set | Requests | First | In the first %d |\n|---|--:|--:|--:|\n", len(all), shortlist)
	var failure error
	for _, set := range sets {
		s, err := broker.measure(ctx, parseSet(set.text), all, *showMisses && set.least == 0)
		if err != nil {
			return fmt.Errorf("%s: %w", set.name, err)
		}
		fmt.Printf("| %s | %d | %.1f%% | %.1f%% |\n", set.name, s.requests, s.percent(s.first), s.percent(s.listed))
		if s.percent(s.listed) < set.least {
			failure = errors.Join(failure, fmt.Errorf("the set %q is below %g%%", set.name, set.least))
		}
	}
	return failure
}

func start(ctx context.Context, stack *loopback.Stack, group *proc.Group) (*broker, error) {
	layout := servers.Layout{Installed: script.Path(""), Data: script.Path("data")}
	all, err := layout.Prepare()
	if err != nil {
		return nil, err
	}
	chosen := slices.DeleteFunc(all, func(s servers.Server) bool { return !slices.Contains(published, s.Name) })
	entries, err := servers.Start(ctx, group, chosen)
	if err != nil {
		return nil, err
	}
	if err := stack.Start(ctx, "laptop", entries, "--share", layout.Files()); err != nil {
		return nil, err
	}
	token, err := stack.Token(ctx, "search")
	if err != nil {
		return nil, err
	}
	b := &broker{client.New(client.Options{Endpoint: stack.Endpoint, MCPToken: token})}
	return b, stack.AwaitReady(ctx, published...)
}

type broker struct{ *client.Client }

// search returns the names on one page of fleet_tools, and the offset of the next page or 0.
func (b *broker) search(ctx context.Context, query string, offset int) (names []string, next int, err error) {
	var page struct {
		Tools      []struct{ Name string }
		NextOffset int `json:"next_offset"`
	}
	result := b.Call(ctx, "fleet_tools", string(mcp.Encode(map[string]any{"query": query, "offset": offset})))
	err = cmp.Or(result.Err(), json.Unmarshal(result.Structured, &page))
	for _, tool := range page.Tools {
		names = append(names, tool.Name)
	}
	return names, page.NextOffset, err
}

func (b *broker) allTools(ctx context.Context) (all []string, err error) {
	for offset := 0; ; {
		names, next, err := b.search(ctx, "", offset)
		all = append(all, names...)
		if offset = next; next == 0 || err != nil {
			return all, err
		}
	}
}

// score counts requests, and those whose right tool came first or was in the shortlist.
type score struct{ requests, first, listed int }

func (s score) percent(count int) float64 { return 100 * float64(count) / float64(max(s.requests, 1)) }

func (b *broker) measure(ctx context.Context, requests []request, all []string, showMisses bool) (score, error) {
	s := score{requests: len(requests)}
	for _, r := range requests {
		isRight := func(name string) bool { return slices.Contains(r.tools, name) }
		if !slices.ContainsFunc(all, isRight) {
			return s, fmt.Errorf("%q needs one of %v, but the broker has only %v", r.text, r.tools, all)
		}
		names, _, err := b.search(ctx, r.text, 0)
		if err != nil {
			return s, err
		}
		names = names[:min(len(names), shortlist)]
		rank := slices.IndexFunc(names, isRight)
		if rank == 0 {
			s.first++
		}
		if rank >= 0 {
			s.listed++
		} else if showMisses {
			fmt.Fprintf(os.Stderr, "%q found %v, not %v\n", r.text, names, r.tools)
		}
	}
	return s, nil
}
