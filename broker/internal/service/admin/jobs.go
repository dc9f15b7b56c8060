package admin

import (
	"context"

	"github.com/nexusd/nexusd/broker/internal/routing/job"
	"github.com/nexusd/nexusd/internal/fault"
)

// Job is a long call, a handle or a task, of any credential.
type Job struct {
	job.Summary
	Who   string `json:"who"`
	WhoID string `json:"who_id"`
}

func describeJob(state job.State) Job {
	if state.Private && state.Progress != nil { // its message may quote what the tool was given
		state.Progress = &job.Progress{Progress: state.Progress.Progress, Total: state.Progress.Total}
	}
	return Job{state.Summary, state.Who, state.WhoID}
}

// Jobs lists those that run, the newest first. With ended, it adds those whose results are stored.
func (s *Session) Jobs(ended bool) []Job {
	jobs := []Job{}
	for _, j := range s.parts.Calls.Jobs.List(job.Anyone) {
		if state := j.State(); ended || state.Status == job.Running {
			jobs = append(jobs, describeJob(state))
		}
	}
	return jobs
}

// CancelJob stops a job's calls, and returns when they have ended.
func (s *Session) CancelJob(ctx context.Context, handle string) (Job, error) {
	j := s.parts.Calls.Jobs.Find(job.Anyone, handle)
	if j == nil {
		return Job{}, fault.New(fault.NotFound, `No job has that handle. "nexusd job list" shows those that run.`)
	}
	if !j.Cancel(ctx) {
		return Job{}, fault.New(fault.Conflict, "The job has ended already.")
	}
	state := j.State()
	record := s.actor.AuditRecord("job.cancel", handle+" of "+state.WhoID)
	record.Tool, record.Node = state.Tool, state.Node
	s.parts.Audit.AddManagement(record)
	return describeJob(state), nil
}
