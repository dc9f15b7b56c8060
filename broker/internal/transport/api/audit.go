package api

import (
	"cmp"
	"strconv"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/internal/fault"
)

// MaxAuditRecords is the largest limit.
const MaxAuditRecords = 10_000

// AuditList answers GET /v1/audit.
type AuditList = audit.Page

func (a *API) listAudit(r request) (any, error) {
	params := r.URL.Query()
	q := audit.Query{
		Who: params.Get("who"), Node: params.Get("node"), Tool: params.Get("tool"), Action: params.Get("action"),
		Outcome: params.Get("outcome"),
	}
	var err error
	if q.Limit, err = strconv.Atoi(cmp.Or(params.Get("limit"), "100")); err != nil || q.Limit < 1 || q.Limit > MaxAuditRecords {
		return nil, fault.New(fault.InvalidArgument, "The limit must be a number from 1 to %d.", MaxAuditRecords)
	}
	if q.Since, err = time.Parse(time.RFC3339, cmp.Or(params.Get("since"), "1970-01-01T00:00:00Z")); err != nil {
		return nil, fault.New(fault.InvalidArgument, "since must be a time such as 2030-01-31T12:00:00Z.")
	}
	if !params.Has("after") {
		return a.Audit.Recent(q)
	}
	cursor, err := strconv.ParseInt(params.Get("after"), 10, 64)
	if err != nil || cursor < 0 {
		return nil, fault.New(fault.InvalidArgument, "after must be the cursor of an earlier answer.")
	}
	return a.Audit.After(cursor, q)
}
