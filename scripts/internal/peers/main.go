//go:build linux

// Peers compares what real MCP servers answer through a broker and a tunnel with what they answer directly, for each
// of the official clients. Run it through scripts/peers, which puts the programs next to it.
package main

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/loopback"
	"github.com/nexusd/nexusd/scripts/internal/peers/servers"
	"github.com/nexusd/nexusd/scripts/internal/script"
)

func main() { script.Main("peers", script.Roles{goClientRole: goClient}, run) }

func run(ctx context.Context, _ []string) error {
	update := flag.Bool("update", false, "write the table to "+docPath)
	restarts := flag.Bool("restarts", false, "only check that the clients resume across restarts")
	outage := flag.Duration("outage", 8*time.Second, "with --restarts: how long the killed broker stays down")
	flag.Parse()
	if *restarts {
		return checkRestarts(ctx, *outage)
	}
	if *update && flag.NArg() > 0 {
		return errors.New("--update needs the results of all servers, so name none")
	}
	layout := servers.Layout{Installed: script.Path(""), Data: script.Path("data")}
	pins, err := layout.Pins()
	if err != nil {
		return err
	}
	chosen, err := choose(layout, flag.Args())
	if err != nil {
		return err
	}
	site := servePage()
	defer site.Close()
	t := &trial{servers: chosen, requests: requestsByServer(layout, site.URL), verdicts: map[string][]*verdict{}}
	if err := errors.Join(t.run(ctx), loopback.Await(context.WithoutCancel(ctx), checkNothingRuns)); err != nil {
		return err
	}
	table := t.table(pins)
	fmt.Print(table)
	if err := t.problems(); err != nil || flag.NArg() > 0 {
		return err
	}
	return checkDoc(docPath, table, *update)
}

// choose returns the named servers, or all of them if none is named.
func choose(layout servers.Layout, names []string) ([]servers.Server, error) {
	all, err := layout.Prepare()
	if err != nil || len(names) == 0 {
		return all, err
	}
	for _, name := range names {
		if !slices.ContainsFunc(all, func(s servers.Server) bool { return s.Name == name }) {
			return nil, fmt.Errorf("there is no server %q; %s lists them", name, docPath)
		}
	}
	return slices.DeleteFunc(all, func(s servers.Server) bool { return !slices.Contains(names, s.Name) }), nil
}

func servePage() *httptest.Server {
	mux := http.NewServeMux()
	mux.HandleFunc("/page", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, page) })
	return httptest.NewServer(mux)
}

func (t *trial) problems() (failures error) {
	for _, server := range t.servers {
		for _, v := range t.verdicts[server.Name] {
			for _, problem := range v.problems {
				failures = errors.Join(failures, fmt.Errorf("%s, %s", server.Name, problem))
			}
		}
		failures = errors.Join(failures, checkExceptions(exceptions, server.Name, t.verdicts[server.Name]))
	}
	return failures
}

// checkNothingRuns fails if another process has this run's folder in its command line, as every server does.
func checkNothingRuns() error {
	files, err := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, file := range files {
		command, _ := os.ReadFile(file) // the process may have ended
		if file != fmt.Sprintf("/proc/%d/cmdline", os.Getpid()) &&
			bytes.Contains(command, []byte(script.Path("")+"/")) {
			err = errors.Join(err, fmt.Errorf("left running: %s: %q", filepath.Dir(file), command))
		}
	}
	return err
}
