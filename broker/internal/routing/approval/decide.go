package approval

import (
	"errors"
	"fmt"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/internal/fault"
)

// The actions in the audit log.
const (
	ActionAllow     = "approval.allow"
	ActionAllowTool = "approval.allow_tool"
	ActionDeny      = "approval.deny"
	actionUse       = "approval.use"
	actionRevoke    = "approval.revoke"
)

var errDenied = fault.New(fault.NotApproved,
	"A person denied this call, so it did not run. Do not repeat it unless they ask you to.")

// ErrNoCall is for an id that is not on the list.
var ErrNoCall = fault.New(fault.NotFound,
	"No call with that id needs a decision: it may have expired, or been cancelled or decided. "+
		`"nexusd approval list" shows those that do.`)

func (q *Queue) decide(by *authn.Principal, id, action string) (Call, error) {
	r, err := q.commit(by, id, action)
	switch {
	case err != nil:
		return Call{}, err
	case action == ActionDeny:
		r.verdict <- verdict{err: errDenied}
	case r.ClientLeft:
		q.grant(newAllowance(r, true))
	default:
		r.verdict <- verdict{}
	}
	return r.Call, nil
}

func (q *Queue) allowTool(by *authn.Principal, id string) (Allowance, error) {
	r, err := q.commit(by, id, ActionAllowTool)
	if err != nil {
		return Allowance{}, err
	}
	a := newAllowance(r, false)
	made := a.Allowance
	q.grant(a)
	r.verdict <- verdict{standing: true}
	return made, nil
}

// commit takes a request off the list and puts the decision on disk. If it succeeds, the verdict is still to be sent.
func (q *Queue) commit(by *authn.Principal, id, action string) (*request, error) {
	r, err := q.take(id, action)
	if err != nil {
		return nil, err
	}
	if err := q.Audit.Commit(r.record(by, action, r.ID, r.Node), nil); err != nil {
		r.verdict <- verdict{err: unrecorded("The decision", err)}
		return nil, err
	}
	return r, nil
}

func (q *Queue) take(id, action string) (*request, error) {
	q.lock()
	defer q.unlock()
	r := q.find(func(r *request) bool { return r.ID == id })
	switch {
	case r == nil:
		return nil, ErrNoCall
	case r.Runtime && action == ActionAllowTool:
		return nil, fault.New(fault.InvalidArgument,
			"This is a change to a node, and not a tool's call. Each of those must be allowed by itself.")
	}
	q.remove(r)
	return r, nil
}

// record names the request's id, which is also that of its allowance, so that each use leads back to its decision.
func (t target) record(by *authn.Principal, action, id, node string) audit.Record {
	record := by.AuditRecord(action, strings.TrimSpace(fmt.Sprintf("%s for %s (%s)", t.server, t.whoID, id)))
	record.Tool, record.Node, record.NodeID = t.tool, node, t.nodeID
	return record
}

func unrecorded(what string, err error) error {
	const format = "%s could not be written to the audit log, so the call did not run."
	if coded, ok := errors.AsType[*fault.Error](err); ok {
		return fault.New(coded.Code, format+" %s", what, coded.Message)
	}
	return fmt.Errorf("%w: %w", fault.New(fault.Internal, format, what), err)
}
