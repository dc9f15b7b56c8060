package call

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/routing/job"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/broker/internal/routing/transfer"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	// copyAction is that of the audit record with a copy's outcome.
	copyAction = "copy"
	// progressEvery spaces a copy's reports.
	progressEvery = 200 * time.Millisecond
	returnTimeout = time.Minute
)

// CopyArguments are those of fleet_copy. In its job, the nodes are ids.
type CopyArguments struct {
	FromNode  string `json:"from_node"`
	FromPath  string `json:"from_path"`
	ToNode    string `json:"to_node"`
	ToPath    string `json:"to_path"`
	Overwrite bool   `json:"overwrite"`
}

// copyTarget is the row of a fleet_copy. It calls file_publish and file_upload as its caller would, and joins their
// links. Until the commit it has changed nothing, so a restarted broker runs it again, and it resumes.
type copyTarget struct {
	CopyArguments
	from, to toolset.CopyEnd
}

func resolveCopy(c *state) *copyTarget {
	t := &copyTarget{}
	_ = json.Unmarshal(c.Arguments, &t.CopyArguments) // fleet_copy wrote them
	c.setNode(c.Node)
	c.record.Action = copyAction
	return t
}

func (t *copyTarget) authorize(c *state) (_ Permit, err error) {
	if !c.tools.MayUseBuiltin(c.Tool) {
		return nil, toolset.ErrUnknownTool(c.Tool)
	}
	if t.from, t.to, err = c.tools.CopyEnds(t.FromNode, t.ToNode); err != nil {
		return nil, err
	}
	c.record.Subject = t.from.Node.Record().Name
	from, to := nodePermit(c.tools, t.from.Node, t.from.Tool, false), nodePermit(c.tools, t.to.Node, t.to.Tool, false)
	return copyPermit(c.caller, from, to), nil
}

// copyPermit joins the permits of a copy's two ends.
func copyPermit(caller *authn.Principal, from, to Permit) Permit {
	return func() bool { return from() && to() && !caller.Scope().Excludes(toolset.CopyTool) }
}

func (*copyTarget) approval(*state) (*approval.Call, error) { return nil, nil }

// publishedFile is what a copy needs of a file_publish result.
type publishedFile struct {
	URL      string       `json:"url"`
	Name     string       `json:"filename"`
	Size     int64        `json:"size_bytes"`
	SHA256   string       `json:"sha256"`
	Archive  bool         `json:"archive"`
	Modified string       `json:"modified"`
	Mode     string       `json:"mode"`
	LeftOut  wire.LeftOut `json:"left_out"`
	Hidden   int          `json:"hidden_left_out"`
}

func (t *copyTarget) dispatch(p *Pipeline, c *state) (_ mcp.Object, err error) {
	if c.work.Resumed {
		t.awaitNodes(c.ctx)
	}
	var source publishedFile
	var forCopy mcp.Raw
	if t.from.Node.Record().Kind == wire.NodeKind {
		forCopy = mcp.Quote(t.key())
	}
	if err := p.callForCopy(c, t.from, map[string]any{"path": t.FromPath}, forCopy, &source); err != nil {
		return nil, err
	}
	defer p.Transfers.Discard(c.ctx, source.URL)

	var target struct{ URL string }
	origin := mcp.Encode(map[string]string{"from_node": c.record.Subject, "from_path": t.FromPath}) // for the owner
	if err := p.callForCopy(c, t.to, t.uploadArguments(source), origin, &target); err != nil {
		return nil, err
	}
	copied, err := p.Transfers.Copy(c.ctx, transfer.Copy{
		From: source.URL, To: target.URL, Via: c.Tool, Progress: copyProgress(c),
		Committing: func() error { return c.row.Sending(nil) },
	})
	if err != nil {
		if !worthResuming(err) {
			p.Transfers.Discard(c.ctx, target.URL)
		}
		return nil, err
	}
	return t.result(source, copied), nil
}

// key is the same for each try of a copy, and tells the source nothing of the target.
func (t *copyTarget) key() string {
	return fmt.Sprintf("%x", sha256.Sum256(mcp.Encode([]any{t.FromPath, t.ToNode, t.ToPath, t.Overwrite})))
}

// awaitNodes gives the nodes time to return that were linked to a broker which has stopped.
func (t *copyTarget) awaitNodes(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, returnTimeout)
	defer cancel()
	for !t.from.Node.Link.Status().Online || !t.to.Node.Link.Status().Online {
		if !clock.Sleep(ctx, progressEvery) {
			return // the call says which one is missing
		}
	}
}

var archiveSuffix = regexp.MustCompile(`\.tar(\.gz|\.s2)?$`)

func (t *copyTarget) uploadArguments(source publishedFile) map[string]any {
	path := t.ToPath
	if strings.HasSuffix(path, "/") || strings.HasSuffix(path, `\`) && t.to.Node.Offer().OS == "windows" {
		name := source.Name
		if source.Archive {
			name = archiveSuffix.ReplaceAllString(name, "")
		}
		// The source chose the name, and must not choose the folder with it.
		if name = strings.NewReplacer("/", "_", `\`, "_").Replace(name); strings.Trim(name, ".") == "" {
			name = "file"
		}
		path += name
	}
	args := map[string]any{"path": path, "size_bytes": source.Size, "sha256": source.SHA256, "overwrite": t.Overwrite}
	if source.Archive {
		args["archive"] = true
	} else if source.Modified != "" && source.Mode != "" {
		args["modified"], args["mode"] = source.Modified, source.Mode
	}
	return args
}

// worthResuming reports whether the same copy may soon be made again, and go on from what has arrived.
func worthResuming(err error) bool {
	final := []fault.Code{
		fault.Cancelled, fault.Unauthorized, fault.Forbidden, fault.InvalidArgument, fault.FileCorrupt, fault.DiskFull,
		fault.Failed,
	}
	coded, ok := errors.AsType[*fault.Error](err)
	return !ok || !slices.Contains(final, coded.Code)
}

func copyProgress(c *state) func(done, total int64) {
	var last time.Time
	return func(done, total int64) {
		if done < total && time.Since(last) < progressEvery {
			return
		}
		last = time.Now()
		c.progress(mcp.Encode(job.Progress{
			Progress: float64(done), Total: float64(total),
			Message: fmt.Sprintf("%.1f of %.1f MB copied", float64(done)/1e6, float64(total)/1e6),
		}))
	}
}

func (t *copyTarget) result(source publishedFile, copied transfer.Copied) mcp.Object {
	leftOut := wire.LeftOut{}
	leftOut.Merge(source.LeftOut)
	leftOut.Hidden = cmp.Or(leftOut.Hidden, source.Hidden) // an older agentlink reports only this
	leftOut.Merge(copied.LeftOut)
	copied.LeftOut = leftOut
	var note string
	if leftOut.Hidden > 0 {
		note = "Hidden files and folders were left out; left_out.hidden counts them."
	}
	name := func(node *fleet.Node) string { return node.Record().Name }
	return mcp.AsObject(mcp.StructuredResult(mcp.Encode(struct {
		FromNode string `json:"from_node"`
		FromPath string `json:"from_path"`
		ToNode   string `json:"to_node"`
		transfer.Copied
		Note string `json:"note,omitempty"`
	}{name(t.from.Node), t.FromPath, name(t.to.Node), copied, note})))
}
