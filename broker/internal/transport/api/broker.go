package api

import (
	"cmp"
	"io"
	"net/http"
	"strconv"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/service/members"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/internal/diag"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/openapi"
)

// MaxAuditRecords is the largest limit of ListAudit.
const MaxAuditRecords = 10_000

// DoctorRequest is the body of RunDoctor, if it has one.
type DoctorRequest struct {
	// WaitMS is how long to wait where a fault shows only as silence.
	WaitMS int64 `json:"wait_ms,omitempty"`
}

// MemberList answers ListMembers.
type MemberList struct {
	Members []members.Info `json:"members"`
}

// The routes about the broker itself.
var (
	ListAudit = Route[None, audit.Page]{
		Pattern: "GET /v1/audit", ID: "listAudit", Summary: "Read the audit log, oldest first",
		Params: []Param{
			{Name: "who"}, {Name: "user"}, {Name: "node"}, {Name: "tool"},
			{Name: "action", Description: "An action, or the part before its dot."},
			{Name: "outcome", Description: `An outcome, or "failed" for any failure.`},
			{Name: "since", Description: "A time such as 2030-01-31T12:00:00Z."},
			{Name: "limit", Type: "integer", Description: "From 1 to 10,000; the default is 100."},
			{Name: "after", Description: "The cursor of an earlier answer."},
		},
		serve: listAudit,
	}
	RunDoctor = Route[DoctorRequest, diag.Report]{
		Pattern: "POST /v1/doctor", ID: "runDoctor", Summary: "Check the broker, its public URL and its nodes",
		serve: func(r *request, body DoctorRequest) (diag.Report, error) {
			return r.admin.RunDoctor(r.Context(), body.WaitMS)
		},
	}
	ListMembers = Route[None, MemberList]{
		Pattern: "GET /v1/cluster", ID: "listMembers",
		Summary: "List the brokers of the cluster; a single one has none",
		serve: func(r *request, _ None) (MemberList, error) {
			all, err := r.admin.Members(r.Context())
			return MemberList{all}, err
		},
	}
	GetOpenAPI = Route[None, mcp.Raw]{
		Pattern: "GET /v1/openapi.json", ID: "getOpenAPI", Summary: "This document",
		serve: func(r *request, _ None) (mcp.Raw, error) { return r.api.OpenAPI(), nil },
	}
)

// Readiness lies outside /v1 and takes no credential. The broker serves it itself.
var Readiness = Route[None, map[string]bool]{Pattern: "GET /readyz"}

func listAudit(r *request, _ None) (page audit.Page, err error) {
	params := r.URL.Query()
	q := audit.Query{
		Who: params.Get("who"), Node: params.Get("node"), Tool: params.Get("tool"), Action: params.Get("action"),
		Outcome: params.Get("outcome"), User: params.Get("user"),
	}
	q.Limit, err = strconv.Atoi(cmp.Or(params.Get("limit"), "100"))
	if err != nil || q.Limit < 1 || q.Limit > MaxAuditRecords {
		return page, fault.New(fault.InvalidArgument, "The limit must be a number from 1 to %d.", MaxAuditRecords)
	}
	q.Since, err = time.Parse(time.RFC3339, cmp.Or(params.Get("since"), "1970-01-01T00:00:00Z"))
	if err != nil {
		return page, fault.New(fault.InvalidArgument, "since must be a time such as 2030-01-31T12:00:00Z.")
	}
	if !params.Has("after") {
		return r.admin.RecentAudit(q)
	}
	cursor, err := strconv.ParseInt(params.Get("after"), 10, 64)
	if err != nil || cursor < 0 {
		return page, fault.New(fault.InvalidArgument, "after must be the cursor of an earlier answer.")
	}
	return r.admin.AuditAfter(cursor, q)
}

func getPluginLog(r *request, _ None) (page pluginhost.LogPage, _ error) {
	limit, err := strconv.Atoi(cmp.Or(r.query("limit"), "100"))
	if err != nil || limit < 1 || limit > pluginhost.MaxLogLines {
		return page, fault.New(
			fault.InvalidArgument,
			"The limit must be a number from 1 to %d.",
			pluginhost.MaxLogLines,
		)
	}
	cursor, err := strconv.ParseInt(cmp.Or(r.query("after"), "0"), 10, 64)
	if err != nil || cursor < 0 {
		return page, fault.New(fault.InvalidArgument, "after must be the cursor of an earlier answer.")
	}
	return r.admin.PluginLog(r.PathValue("plugin"), cursor, limit)
}

// PluginList answers ListPlugins.
type PluginList struct {
	Plugins []pluginhost.Info `json:"plugins"`
}

// RemovedPlugin answers RemovePlugin.
type RemovedPlugin struct {
	Name   string `json:"name"`
	Purged bool   `json:"purged"`
}

// The routes that manage plugins.
var (
	ListPlugins = Route[None, PluginList]{
		Pattern: "GET /v1/plugins", ID: "listPlugins", Summary: "List the plugins",
		serve: func(r *request, _ None) (PluginList, error) {
			plugins, err := r.admin.Plugins()
			return PluginList{plugins}, err
		},
	}
	InstallPlugin = Route[io.Reader, pluginhost.Info]{
		Pattern: "POST /v1/plugins", ID: "installPlugin",
		Summary: "Install or upgrade a plugin; the body is its program, or its folder as a tar",
		Status:  http.StatusCreated, Auth: openapi.Host,
		serve: func(r *request, program io.Reader) (pluginhost.Info, error) {
			return r.admin.InstallPlugin(r.Context(), program)
		},
	}
	InspectPlugin = Route[io.Reader, pluginhost.Info]{
		Pattern: "POST /v1/plugins/inspect", ID: "inspectPlugin", Auth: openapi.Host,
		Summary: "Run a plugin only to learn what it asks for; the body is that of installPlugin",
		serve: func(r *request, program io.Reader) (pluginhost.Info, error) {
			return r.admin.InspectPlugin(r.Context(), program)
		},
	}
	GetPluginLog = Route[None, pluginhost.LogPage]{
		Pattern: "GET /v1/plugins/{plugin}/logs", ID: "getPluginLog", Summary: "Read a plugin's latest output",
		Params: []Param{
			{Name: "limit", Type: "integer", Description: "From 1 to 1,000; the default is 100."},
			{Name: "after", Description: "The cursor of an earlier answer."},
		},
		serve: getPluginLog,
	}
	GetPlugin = Route[None, pluginhost.Info]{
		Pattern: "GET /v1/plugins/{plugin}", ID: "getPlugin", Summary: "Show a plugin",
		serve: func(r *request, _ None) (pluginhost.Info, error) { return r.admin.Plugin(r.PathValue("plugin")) },
	}
	RemovePlugin = Route[None, RemovedPlugin]{
		Pattern: "DELETE /v1/plugins/{plugin}", ID: "removePlugin", Summary: "Uninstall a plugin",
		Params: []Param{{Name: "purge", Type: "boolean", Description: "Delete its data too."}},
		serve: func(r *request, _ None) (RemovedPlugin, error) {
			removed := RemovedPlugin{Name: r.PathValue("plugin"), Purged: r.query("purge") == "true"}
			return removed, r.admin.RemovePlugin(r.Context(), removed.Name, removed.Purged)
		},
	}
	ControlPlugin = Route[None, pluginhost.Info]{
		Pattern: "POST /v1/plugins/{plugin}/{action}", ID: "controlPlugin",
		Summary: "Restart, enable or disable a plugin",
		Params:  []Param{{Name: "action", Enum: []string{"restart", "enable", "disable"}}},
		serve: func(r *request, _ None) (pluginhost.Info, error) {
			return r.admin.ControlPlugin(r.Context(), r.PathValue("plugin"), r.PathValue("action"))
		},
	}
	GetSettings = Route[None, hostcore.Settings]{
		Pattern: "GET /v1/plugins/{plugin}/settings", ID: "getSettings",
		Summary: "Show a plugin's settings, without its secrets",
		serve:   func(r *request, _ None) (hostcore.Settings, error) { return r.admin.Settings(r.PathValue("plugin")) },
	}
	ChangeSettings = Route[anyObject, hostcore.Settings]{
		Pattern: "PATCH /v1/plugins/{plugin}/settings", ID: "changeSettings",
		Summary: "Change settings; null resets one",
		Params: []Param{{
			Name: "confirmed", Type: "boolean",
			Description: "Go on although the plugin warns, as when data would be deleted.",
		}},
		serve: func(r *request, changes anyObject) (hostcore.Settings, error) {
			plugin := r.PathValue("plugin")
			if err := r.admin.ChangeSettings(r.Context(), plugin, changes, r.query("confirmed") == "true"); err != nil {
				return hostcore.Settings{}, err
			}
			return r.admin.Settings(plugin)
		},
	}
)
