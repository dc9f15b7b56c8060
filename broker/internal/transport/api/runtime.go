package api

import (
	"net/http"
	"net/url"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/internal/fault"
)

const (
	runtimeRoot = "/internal/runtime"
	maxSegment  = 255
	// maxRuntimeBody is the most that an AgentDock takes.
	maxRuntimeBody = 64 << 10
)

// askNode passes a request to the node that r names, and does not wait for one that is away.
func (a *API) askNode(r request, ask call.RuntimeRequest) (any, error) {
	node, err := a.Fleet.Find(r.PathValue("node"))
	if err != nil {
		return nil, err
	}
	switch refusal := node.Refusal(); {
	case refusal != nil && refusal.Code == fault.NodeDisabled:
		return nil, refusal
	case !node.Link.Status().Online:
		return nil, fault.New(fault.NodeOffline,
			"The node %q is offline, and only it knows its tasks, Skills and MCP servers. "+
				"Nothing was sent; try again when it is back.", node.Record().Name)
	case len(ask.Body) > maxRuntimeBody:
		return nil, fault.New(fault.RequestTooLarge,
			"A request to a node's runtime has at most %d KiB. Nothing was sent.", maxRuntimeBody>>10)
	}
	ask.Node = node.ID
	return a.Calls.CallRuntime(r.Context(), r.owner, ask)
}

// readNode gets the route that segments spell, with those of r's query parameters that are passed.
func (a *API) readNode(r request, segments []string, passed ...string) (any, error) {
	target, err := runtimePath(segments...)
	if err != nil {
		return nil, err
	}
	query := url.Values{}
	for _, name := range passed {
		if value := r.URL.Query().Get(name); value != "" {
			query.Set(name, value)
		}
	}
	if len(query) > 0 {
		target += "?" + query.Encode()
	}
	return a.askNode(r, call.RuntimeRequest{Method: http.MethodGet, Target: target})
}

func runtimePath(segments ...string) (string, error) {
	path := runtimeRoot
	for _, segment := range segments {
		if err := CheckSegment(segment); err != nil {
			return "", err
		}
		path += "/" + url.PathEscape(segment)
	}
	return path, nil
}

// CheckSegment refuses a name that could lead to another of a node's routes. Escaping
// is not enough: an AgentDock gets the path decoded, and may decode it once more.
func CheckSegment(name string) error {
	decoded, _ := url.PathUnescape(name) // what does not decode is taken as it is
	steps := func(text string) bool { return strings.ContainsAny(text, `/\`) || strings.Trim(text, ". ") == "" }
	if steps(name) || decoded != "" && steps(decoded) || len(name) > maxSegment || !utf8.ValidString(name) ||
		strings.ContainsFunc(name, unicode.IsControl) {
		return fault.New(fault.InvalidArgument,
			"A name or id has 1 to %d bytes, is not only dots, and holds no slash, backslash or control character.",
			maxSegment)
	}
	return nil
}
