package api

import (
	"net/http"
	"slices"
	"strconv"

	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/internal/fault"
)

const maxTasks = 200

func (a *API) listTasks(r request) (any, error) {
	query := r.URL.Query()
	if !slices.Contains([]string{"", "active", "blocked", "completed"}, query.Get("status")) {
		return nil, fault.New(fault.InvalidArgument, "The status must be active, blocked or completed.")
	}
	if limit, err := strconv.Atoi(query.Get("limit")); query.Get("limit") != "" && (err != nil || limit < 1 || limit > maxTasks) {
		return nil, fault.New(fault.InvalidArgument, "The limit must be a number from 1 to %d.", maxTasks)
	}
	return a.readNode(r, []string{"tasks"}, "status", "limit")
}

func (a *API) showTask(r request) (any, error) {
	return a.readNode(r, []string{"tasks", r.PathValue("task")})
}

func (a *API) deleteTask(r request) (any, error) {
	target, err := runtimePath("tasks", r.PathValue("task"))
	if err != nil {
		return nil, err
	}
	return a.askNode(r, call.RuntimeRequest{
		Method: http.MethodDelete, Target: target, Change: "node.task.delete", Subject: r.PathValue("task"),
	})
}
