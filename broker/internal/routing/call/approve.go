package call

import (
	"context"

	"github.com/nexusd/nexusd/broker/internal/routing/approval"
)

// approve holds a destructive call until the owner decides, if the caller's credential demands that.
func (p *Pipeline) approve(c *state) error {
	if !c.caller.Scope().Approve {
		return nil
	}
	shown, err := c.target.approval(c)
	if err != nil || shown == nil {
		return err
	}
	shown.Who = c.caller.Name
	shown.WhoID = c.caller.ID
	shown.Via = c.Via
	shown.Node = c.record.Node
	shown.NodeID = c.record.NodeID
	shown.Extra = withInput(c.Extra, nil, c.Questions.Responses)

	ctx, release := c.caller.BindUntilExpiry(c.ctx)
	defer release()
	waiter := approval.Waiter{Connection: c.Connection, Progress: c.progress, Patient: c.row.Patient}
	if c.work != nil && !c.work.Fleet && !c.row.Patient() { // its client's connection ended with the last process
		waiter.Connection = ended()
	}
	if err := p.Approvals.Hold(ctx, *shown, waiter); err != nil {
		return err
	}
	return c.recheck()
}

func ended() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}
