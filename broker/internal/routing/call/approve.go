package call

import (
	"bytes"
	"cmp"
	"context"

	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/internal/mcp"
)

// approve holds a destructive call until a person decides, if the caller's credential demands that. It holds any
// call for which a guard does.
func (p *Pipeline) approve(c *state) error {
	shown, err := c.toApprove()
	if err != nil || shown == nil {
		return err
	}
	shown.Caller = c.caller
	waiting := cmp.Or(c.parent, c) // a copy's calls have its client
	shown.StartedAt = waiting.record.Time
	shown.Via = c.Via
	shown.Node = c.record.Node
	shown.NodeID = c.record.NodeID
	shown.Extra = withInput(c.Extra, nil, c.Questions.Responses)
	shown.State = c.Questions.State

	ctx, release := c.caller.BindUntilExpiry(c.ctx)
	defer release()
	waiter := approval.Waiter{
		Connection: waiting.Connection, Progress: waiting.progress, Patient: waiting.row.Patient, UseMeta: c.useMeta,
	}
	switch {
	case waiting.work == nil:
	case waiting.work.Fleet:
		waiter.Connection = waiting.work.Connection
	case !waiting.row.Patient(): // its client's connection ended with the last process
		waiter.Connection = ended()
	}
	span := c.span.startApproval()
	err = p.Approvals.Hold(ctx, *shown, waiter)
	if span.end(err); err != nil {
		return cmp.Or(p.Cluster.Err(), err) // that ends the request, which would pass for a client that has left
	}
	return c.recheck()
}

func (c *state) toApprove() (*approval.Call, error) {
	switch {
	case c.demands != nil:
		subject, _ := c.subject()
		shown := &approval.Call{Tool: cmp.Or(c.Method, subject.Tool), Arguments: c.args.JSON(), Demands: c.demands}
		shown.Server = c.server()
		return shown, nil
	case c.caller.Scope().Approve:
		return c.target.approval(c)
	}
	return nil, nil
}

func ended() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}

// useMeta replaces the call's _meta, so that no part of what runs is new to whoever allowed it.
func (c *state) useMeta(meta mcp.Raw) {
	params := mcp.AsObject(c.Extra)
	if bytes.Equal(params.Take("_meta"), meta) {
		return
	}
	if meta != nil {
		params.Set("_meta", meta)
	}
	c.Extra = nil
	if len(params) > 0 {
		c.Extra = params.JSON()
	}
	c.row.SetExtra(c.Extra) // a restart may send the call anew
}
