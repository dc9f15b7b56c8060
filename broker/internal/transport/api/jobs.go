package api

import "github.com/nexusd/nexusd/broker/internal/service/admin"

// JobList answers ListJobs.
type JobList struct {
	Jobs []admin.Job `json:"jobs"`
}

// The routes about long calls, handles and tasks.
var (
	ListJobs = Route[None, JobList]{
		Pattern: "GET /v1/jobs", ID: "listJobs", Summary: "List the long calls, handles and tasks that run",
		Params: []Param{{Name: "all", Type: "boolean", Description: "Also list ended ones whose results are stored."}},
		serve: func(r *request, _ None) (JobList, error) {
			return JobList{r.admin.Jobs(r.URL.Query().Get("all") == "true")}, nil
		},
	}
	CancelJob = Route[None, admin.Job]{
		Pattern: "POST /v1/jobs/{job}/cancel", ID: "cancelJob", Summary: "Cancel a job's calls",
		serve: func(r *request, _ None) (admin.Job, error) {
			return r.admin.CancelJob(r.Context(), r.PathValue("job"))
		},
	}
)
