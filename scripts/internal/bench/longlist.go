//go:build linux

package main

import (
	"context"
	"fmt"
	"net/http"
	"time"

	"github.com/nexusd/nexusd/internal/mcp"
)

// timeLongLists uses a server's own endpoint, whose list is the only one that is never cut short.
func timeLongLists(ctx context.Context, s *site) error {
	for _, tools := range []int{200, 2_000} {
		size, name := fmt.Sprint(tools, " tools: "), fmt.Sprint("wide", tools)
		// The node's limit also counts the tools of its library.
		common := tools - ownTools - len(libraryTools()) - 1
		at := func(method, params string) sender {
			return s.route(ctx, http.MethodPost, "/nodes/"+name+"-0/shop/mcp", request(method, params))
		}
		list := probe{"tools/list at its endpoint", ownTool(tools, 0).Name, at("tools/list", "{}")}
		start := time.Now()
		if _, err := s.startGroup(name, 1, tools, common); err != nil {
			return err
		}
		onEveryBroker := func() (err error) { // the balancer takes them in turn
			for i := 0; i < len(s.brokers) && err == nil; i++ {
				err = list.check()
			}
			return err
		}
		if err := s.Env.Await(ctx, "the tools", time.Minute, onEveryBroker); err != nil {
			return err
		}
		s.record(size+"from the start of a new node to its list, ms", millis(time.Since(start)))
		say := fmt.Sprintf(`{"node_id":"%s-0","text":%q}`, name, greeting)
		err := s.timeProbes(size+"%s, ms", millis, []probe{
			list,
			{"initialize at its endpoint", `"serverInfo"`, at("initialize", initializeParams)},
			{"a call at its endpoint", greeting, at(mcp.CallTool, `{"name":"say","arguments":`+echoArguments+`}`)},
			{"a call on /mcp", greeting, s.tool(ctx, "say", say)},
			{"console, its page", name, s.page("/nodes/" + name + "-0")},
		})
		if err != nil {
			return err
		}
	}
	return nil
}
