package console

import (
	"slices"
	"time"

	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/internal/fault"
)

func editGuard(r *request) error {
	var change pluginhost.GuardChange
	if onFailure := r.PostFormValue("on_failure"); onFailure != r.PostFormValue("on_failure_was") {
		change.OnFailure = &onFailure
	}
	if typed := r.PostFormValue("timeout"); typed != r.PostFormValue("timeout_was") {
		timeout, err := time.ParseDuration(typed)
		if err != nil {
			return fault.New(fault.InvalidArgument, "%.40q is not a time such as 5s or 500ms.", typed)
		}
		change.TimeoutMS = new(timeout.Milliseconds())
	}
	_, err := r.admin.EditGuard(r.Context(), r.PostFormValue("guard"), change)
	return r.reload(err, "The guard is saved.")
}

// moveGuardUp swaps a guard with the one before it.
func moveGuardUp(r *request) error {
	var order []string
	guards, _ := r.admin.Guards() // OrderGuards gives the refusal
	for _, guard := range guards {
		order = append(order, guard.Name)
	}
	name := r.PostFormValue("guard")
	at := slices.Index(order, name)
	if at > 0 {
		order[at-1], order[at] = name, order[at-1]
	} else if at < 0 {
		order = []string{name} // for the refusal
	}
	return r.reload(r.admin.OrderGuards(r.Context(), order), "The guards run in the new order.")
}
