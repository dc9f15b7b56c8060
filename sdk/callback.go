package sdk

import (
	"cmp"
	"context"
	"net/http"
	"sort"

	"github.com/nexusd/nexusd/internal/fault"
)

// maxCallbackAnswer is the most that an AgentDock node reads of an answer.
const maxCallbackAnswer = 2 << 20

// Callback is JSON for a route of AgentDockNodes. statuses gives the HTTP status of the
// plugin's own codes. An answer that the node could not read whole becomes an error.
func Callback[In any](statuses map[string]int, handler func(*http.Request, In) (any, error)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var out any
		in, err := readJSON[In](r)
		if err == nil {
			out, err = handler(r, in)
		}
		if err == nil && !FitsNode(out) {
			err = Errorf(fault.ResultTooLarge,
				"The answer is over the %d MiB that an AgentDock node reads. "+
					"Use the broker's own tool on /mcp instead.", maxCallbackAnswer>>20)
			// The node asked for too much, and a status of 5xx would invite it to ask again.
			status := cmp.Or(statuses[fault.ResultTooLarge], http.StatusBadRequest)
			writeError(w, err, map[string]int{fault.ResultTooLarge: status})
			return
		}
		if err != nil {
			writeError(w, err, statuses)
			return
		}
		writeJSON(w, http.StatusOK, out)
	})
}

// FitsNode reports whether an AgentDock node can read answer whole.
func FitsNode(answer any) bool {
	body, _ := marshal(answer) // writing it reports the error
	return len(body) < maxCallbackAnswer
}

// CutForNode returns answer(n) for the largest n, up to most, that FitsNode.
func CutForNode(most int, answer func(n int) any) any {
	if whole := answer(most); FitsNode(whole) {
		return whole
	}
	return answer(sort.Search(most, func(n int) bool { return !FitsNode(answer(n + 1)) }))
}

// RequireOfNode refuses a node that lacks one of this plugin's permissions, and tells it
// the command that grants it. act completes "This node may not". All other callers pass.
func RequireOfNode(ctx context.Context, permission, act string) error {
	caller := CallerOf(ctx)
	if caller.Kind != NodeCaller || caller.Has(permission) {
		return nil
	}
	// The id, because a node chooses its own name, and this is pasted into a shell.
	return Errorf(Forbidden,
		"This node may not %s. The owner can allow that, on the broker, with: nexusd node allow %s %s.%s",
		act, caller.ID, callOf(ctx).server.plugin.manifest.GetName(), permission)
}
