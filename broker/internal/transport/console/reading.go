package console

import (
	"context"
	"net/http"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/sdk/page"
)

// changeTimeout is long, since a change may have to start a server.
const changeTimeout = time.Minute

// reading is a page whose content comes from its node, after the page itself has arrived.
type nodePage struct {
	nodeRequest
	// Content is nil until the node has answered.
	Content map[string]any
	Failure *fault.Error
	// From, if set, is where the content is loaded from.
	From string
}

// WaitURL is the address at which a browser without the script waits for the node.
func (n nodeRequest) WaitURL() string { return n.with("wait", "yes") }

// read shows a page. It asks the node only for the script's request, or at the WaitURL address.
func (r nodePage) read(name string, find func(context.Context) (map[string]any, error)) error {
	if !r.Reachable() || !r.isFragment() && r.Query("wait") == "" {
		return r.show(name, r)
	}
	ctx, cancel := r.withTimeout(r.Context())
	defer cancel()
	found, err := find(ctx)
	status := http.StatusOK
	if err != nil {
		status, r.Failure = web.Explain(r.w, r.Request, err)
	} else {
		r.Content = found
	}
	return r.showAs(status, name, r)
}

func (n nodeRequest) read(name string, find func(context.Context) (map[string]any, error)) error {
	return nodePage{nodeRequest: n}.read(name, find)
}

func (n nodeRequest) withTimeout(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, n.console.Timeout,
		fault.New(fault.Unavailable,
			"The node %q did not answer within %v. It may be busy, or its link may be failing.", n.Node.Name,
			n.console.Timeout))
}

// request goes to the route that segments spell below the node's own.
func (n nodeRequest) send(
	ctx context.Context, method string, segments []string, body any, query ...any,
) (got object, err error) {
	for _, segment := range segments {
		if err := api.CheckSegment(segment); err != nil { // the API's mux would redirect some of these
			return nil, err
		}
	}
	err = n.ask(ctx, method, page.Link(route(append([]string{"nodes", n.Node.ID}, segments...)...), query...), body,
		&got)
	return got, err
}

func (n nodeRequest) get(ctx context.Context, segments []string, query ...any) (object, error) {
	return n.send(ctx, http.MethodGet, segments, nil, query...)
}

// alter makes a change on the node.
func (n nodeRequest) alter(method string, body any, segments ...string) (object, error) {
	ctx, cancel := context.WithTimeoutCause(n.Context(), changeTimeout,
		fault.New(fault.OutcomeUnknown,
			"The node %q did not answer within a minute. It may have made the change: check before repeating it.",
			n.Node.Name))
	defer cancel()
	defer n.console.summaryCache.forget(n.Node.ID)
	return n.send(ctx, method, segments, body)
}

// paged returns one page of items, with its pager.
func (v *request) paginate(items []object, perPage int) ([]object, page.Pager) {
	pager := page.Paginate(v.Request, len(items), perPage)
	return items[pager.Start:pager.End], pager
}
