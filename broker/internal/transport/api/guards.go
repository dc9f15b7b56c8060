package api

import "github.com/nexusd/nexusd/broker/internal/service/pluginhost"

// GuardList answers ListGuards and OrderGuards.
type GuardList struct {
	Guards []pluginhost.GuardInfo `json:"guards"`
}

// GuardOrder is the body of OrderGuards.
type GuardOrder struct {
	// Order names the guards that run first. The others follow, in the order that they had.
	Order []string `json:"order"`
}

// The routes about guards.
var (
	ListGuards = Route[None, GuardList]{
		Pattern: "GET /v1/guards", ID: "listGuards", Summary: "List the guards, in the order in which they run",
		serve: listGuards,
	}
	OrderGuards = Route[GuardOrder, GuardList]{
		Pattern: "PATCH /v1/guards", ID: "orderGuards", Summary: "Set the order of the guards",
		serve: func(r *request, body GuardOrder) (GuardList, error) {
			if err := r.admin.OrderGuards(r.Context(), body.Order); err != nil {
				return GuardList{}, err
			}
			return listGuards(r, None{})
		},
	}
	EditGuard = Route[pluginhost.GuardChange, pluginhost.GuardInfo]{
		Pattern: "PATCH /v1/guards/{guard}", ID: "editGuard",
		Summary: "Change a guard's timeout, or whether its failure refuses calls",
		serve: func(r *request, change pluginhost.GuardChange) (pluginhost.GuardInfo, error) {
			return r.admin.EditGuard(r.Context(), r.PathValue("guard"), change)
		},
	}
)

func listGuards(r *request, _ None) (GuardList, error) {
	guards, err := r.admin.Guards()
	return GuardList{guards}, err
}
