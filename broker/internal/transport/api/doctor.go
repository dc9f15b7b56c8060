package api

import (
	"cmp"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/internal/diag"
	"github.com/nexusd/nexusd/internal/fault"
)

// DoctorRequest is the body of POST /v1/doctor, if it has one.
type DoctorRequest struct {
	// WaitMS is how long to wait where a fault shows only as silence.
	WaitMS int64 `json:"wait_ms,omitempty"`
}

func (a *API) runDoctor(r request) (any, error) {
	var wanted DoctorRequest
	if err := r.decode(&wanted); err != nil {
		return nil, err
	}
	if longest := diag.MaxWait.Milliseconds(); wanted.WaitMS < 0 || wanted.WaitMS > longest {
		return nil, fault.New(fault.InvalidArgument, "wait_ms must be from 1 to %d.", longest)
	}
	record := audit.Record{Time: time.Now(), Who: r.owner.Name, WhoID: r.owner.ID, Action: "doctor"}
	report, err := a.Doctor.Run(r.Context(), cmp.Or(time.Duration(wanted.WaitMS)*time.Millisecond, diag.DefaultWait))
	record.Finish(err)
	a.Audit.Add(record) // not Commit: a full disk must not swallow the report that names it
	return report, err
}
