package admin

import (
	"context"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/routing/job"
	"github.com/nexusd/nexusd/internal/fault"
)

// Job is a long call, a handle or a task, of any credential.
type Job struct {
	job.Summary
	Who    string `json:"who"`
	WhoID  string `json:"who_id"`
	User   string `json:"user,omitempty"`
	UserID string `json:"user_id,omitempty"`
}

func (s *Session) describeJob(state job.State) Job {
	// The message may quote what the tool was given.
	if state.Progress != nil && (state.Private || !s.Allows(authz.SeeContent, whose(state.Caller))) {
		state.Progress = &job.Progress{Progress: state.Progress.Progress, Total: state.Progress.Total}
	}
	user := state.Caller.User()
	return Job{state.Summary, s.nameOf(state.Caller), state.WhoID, user.Name, user.ID}
}

// Jobs lists those that run, the newest first. With ended, it adds those whose results are stored.
func (s *Session) Jobs(ended bool) []Job {
	jobs := []Job{}
	parts, err := s.openOwn(authz.View)
	if err != nil {
		return jobs
	}
	for _, state := range parts.Calls.Jobs.List(context.Background(), job.Query{Owner: job.Anyone, Running: !ended}) {
		if s.Allows(authz.View, whose(state.Caller)) {
			jobs = append(jobs, s.describeJob(state))
		}
	}
	return jobs
}

// CancelJob stops a job's calls, and returns when they have ended.
func (s *Session) CancelJob(ctx context.Context, handle string) (Job, error) {
	parts, err := s.openOwn(authz.Change)
	if err != nil {
		return Job{}, err
	}
	j, err := parts.Calls.Jobs.Reach(ctx, job.Anyone, handle)
	if err != nil {
		return Job{}, err
	} else if j == nil || !s.Allows(authz.Change, whose(j.State().Caller)) {
		return Job{}, fault.New(fault.NotFound, `No job has that handle. "nexusd job list" shows those that run.`)
	}
	if wasRunning, err := j.Cancel(ctx); err != nil {
		return Job{}, err
	} else if !wasRunning {
		return Job{}, fault.New(fault.Conflict, "The job has ended already.")
	}
	state := j.State()
	record := s.actor.AuditRecord("job.cancel", handle+" of "+state.WhoID)
	record.Tool, record.Node = state.Tool, state.Node
	parts.Audit.AddManagement(record)
	return s.describeJob(state), nil
}
