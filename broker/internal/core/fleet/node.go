// Package fleet holds the nodes: their pairing, names and tools, and the way to reach each one.
package fleet

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// Link is the way to one node. It outlasts any one connection, and hides which protocol the node speaks.
type Link interface {
	// Call runs a tool, or another request, at most once. An error is a *fault.Error, an *mcp.Error or ctx's cause.
	Call(ctx context.Context, call wire.Call, caller Caller) (mcp.Raw, error)
	// ReadFile fills buffer, of at most wire.MaxChunk bytes, from a published file. An empty buffer asks only whether
	// the file is there. A download that is underWay waits for a lost link as long as a running call does.
	ReadFile(ctx context.Context, read wire.FileRead, buffer []byte, underWay bool) error
	// Request sends a request to the node's runtime API, at most once.
	Request(ctx context.Context, credential, method, target string, body mcp.Raw) (mcp.Raw, error)
	Status() Status
	// Drop ends the node's connections, also those that are still starting, and fails its calls.
	Drop(reason *fault.Error)
}

// FileWriter is a Link whose node may take uploads, and answers the requests under wire.FilesPath.
type FileWriter interface {
	// WriteFile stores data, of at most wire.MaxChunk bytes, in an upload of about fileSize bytes.
	// It waits for a lost link as long as a running call does.
	WriteFile(ctx context.Context, write wire.FileWrite, fileSize int64, data []byte) error
}

// SelfDescribing is a Link whose node has more context for a model than its manifest holds.
type SelfDescribing interface {
	// LocalContext returns a JSON object of bounded size. If ctx ends first, it is the last one.
	LocalContext(ctx context.Context) (mcp.Raw, error)
}

// Queueing is a Link whose downloads need a longer queue than the usual tenth of a round trip to keep their rate.
type Queueing interface {
	// QueueShare is the part of a round trip by which downloads may delay a call.
	QueueShare() float64
}

// Prober is a Link whose files may travel on other connections than its calls.
type Prober interface {
	// Probe makes one round trip to the node, on the connection of its calls.
	Probe(ctx context.Context) error
}

// Caller is the side that waits for a call. Its fields are optional.
type Caller struct {
	// Share is that of the caller's principal. Without it, the call counts for its credential.
	Share string
	// Notify is called on the caller's goroutine. It gets whatever the node sends, so it must choose.
	Notify wire.Notify
	// Connection is for a call that runs on when its client has gone. Once this has
	// ended, the call is cancelled if a new one of its credential needs its slot.
	Connection context.Context
	// Memory gets the result's reservation, for the caller to release when it has passed that on.
	Memory *memory.Reservation
	// Recorder is told of the call before a Keeping link sends it.
	Recorder Recorder
	// Ran gets the time in which the call ran on the node, by the broker's clock, if the node reports that.
	Ran *Interval
}

// Interval is a stretch of time.
type Interval struct{ Start, End time.Time }

// Gone reports whether the call's client has left, and has not come back.
func (c Caller) Gone() bool {
	return c.Connection != nil && c.Connection.Err() != nil && (c.Recorder == nil || !c.Recorder.Followed())
}

// Status is the state of a Link.
type Status struct {
	Online      bool      `json:"online"`
	Transport   string    `json:"transport"`
	RoundTripMS float64   `json:"round_trip_ms,omitzero"`
	LastSeen    time.Time `json:"last_seen,omitzero"`
	Warning     string    `json:"warning,omitempty"`
}

// Record is the durable part of a node.
type Record struct {
	ID       string    `json:"id"`
	Name     string    `json:"name"`
	Kind     string    `json:"kind"`
	Enabled  bool      `json:"enabled"`
	Tags     []string  `json:"tags"`
	PairedAt time.Time `json:"paired_at"`
	// Description is the owner's note on what the machine is for. Models read it.
	Description string `json:"description,omitempty"`
	// Permissions holds what the owner has granted to the node's call-backs, as PLUGIN.NAME.
	Permissions []string `json:"permissions,omitempty"`
	authn.Holder
	// Personal is set on a member's node until an admin shares it.
	Personal bool `json:"personal,omitempty"`
	// Private is set while a permission opens its user's private data to it. Only their own credentials then use it.
	Private bool `json:"private,omitempty"`
}

// Authz returns the node as package authz judges it.
func (r Record) Authz() authz.Node {
	return authz.Node{
		ID: r.ID, Tags: r.Tags, UserID: r.UserID, Personal: r.Personal, Delegated: r.MadeBy != "", Private: r.Private,
	}
}

// Space is where the node's name and those of its tools count: its user's id if it is personal, and else "".
func (r Record) Space() string {
	if r.Personal {
		return r.UserID
	}
	return ""
}

// CallsBack reports whether the node's kind uses the plugins' routes. agentlink does not.
func (r Record) CallsBack() bool { return r.Kind != wire.NodeKind }

type storedNode struct {
	Record
	DeviceID  string     `json:"device_id"`
	TokenHash authn.Hash `json:"token_hash"`
	// Expected is set from a node's link until its goodbye, so that a restarted broker knows for whom to wait.
	Expected bool `json:"expected"`
	// Reconfigured counts the changes that were sent to its runtime.
	Reconfigured uint64 `json:"reconfigured,omitempty"`
	// OffByUser is set while the node is disabled by its user, and by no admin.
	OffByUser bool `json:"off_by_user,omitempty"`
	removed   bool
	// suspended is set while its user is disabled.
	suspended bool
}

// Offer is what a node last said of itself. It never changes.
type Offer struct {
	Version, OS, Arch string
	// Warning is a fault that the node reports of itself as a whole.
	Warning string
	*catalog.Set

	// stored is that of the manifest in the store, if this is made from all of it.
	stored digest
}

// Node is one paired machine.
type Node struct {
	ID   string
	Link Link
	// Calls counts the calls that were started, so that transfers can yield to them.
	Calls atomic.Uint64

	fleet  *Fleet
	stored atomic.Pointer[storedNode]
	offer  atomic.Pointer[Offer]

	// unnamed is set while its stored manifest has tools without listings. It needs the Fleet's writing.
	unnamed bool
	// unsaved is what it has said and the store has yet to get. Changing it needs the Fleet's reportMu.
	unsaved atomic.Pointer[report]

	grantMu     sync.Mutex
	grantCtx    context.Context // nil until it is asked for
	revokeGrant context.CancelFunc
}

// Record returns the node's current record. It is not Enabled while its user is disabled.
func (n *Node) Record() Record {
	stored := n.stored.Load()
	record := stored.Record
	record.Enabled = record.Enabled && !stored.suspended
	return record
}

// Authz is that of the current record, which it does not copy.
func (n *Node) Authz() authz.Node { return n.stored.Load().Authz() }

// Grant returns the current record, and a context that ends when the node is
// disabled or removed, gets another Holder, or loses one of that record's permissions.
func (n *Node) Grant() (Record, context.Context) {
	n.grantMu.Lock()
	defer n.grantMu.Unlock()
	if n.grantCtx == nil {
		n.grantCtx, n.revokeGrant = context.WithCancel(context.Background())
	}
	return n.Record(), n.grantCtx
}

// Share is the name in which the node holds its part of a limit. A user's personal nodes have one part together.
func (n *Node) Share() string {
	if stored := n.stored.Load(); stored != nil && stored.Personal {
		return stored.UserID
	}
	return n.ID
}

// DeviceID is what the node called itself when it paired.
func (n *Node) DeviceID() string { return n.stored.Load().DeviceID }

// Offer returns the node's tools. They stay while it is offline.
func (n *Node) Offer() *Offer { return n.offer.Load() }

// Stamp differs after each change of the node's offer, and each that was sent to its runtime, so that pages can follow
// them. It is the same on every broker.
func (n *Node) Stamp() string {
	offer, sum := n.Offer(), sha256.New()
	sum.Write(mcp.Encode([]any{n.stored.Load().Reconfigured, offer.stored.whole, offer.Servers}))
	for tool := range offer.All {
		sum.Write(mcp.Encode([]any{tool.Name, tool.Curation, tool.Change != nil}))
	}
	return hex.EncodeToString(sum.Sum(nil)[:8])
}

// HasLinked reports whether the node has ever said what it is.
func (n *Node) HasLinked() bool {
	offer := n.Offer()
	return offer.Version != "" || offer.OS != "" || len(offer.Servers) > 0
}

// Expected reports whether the node's last link ended without a goodbye.
func (n *Node) Expected() bool {
	if said := n.unsaved.Load(); said != nil && said.expected != nil {
		return *said.expected
	}
	return n.stored.Load().Expected
}

// Refusal says why the node may not link, or is nil.
func (n *Node) Refusal() *fault.Error {
	switch stored := n.stored.Load(); {
	case stored.removed:
		return errRemoved
	case !stored.Enabled:
		return errDisabled
	case stored.suspended:
		return errSuspended
	}
	return nil
}

var (
	errRemoved = fault.New(fault.Unauthorized,
		"The broker does not know this device token; the node may have been removed. Pair it again.")
	errDisabled  = fault.New(fault.NodeDisabled, `This node is disabled. "nexusd node enable" undoes that.`)
	errSuspended = fault.New(fault.NodeDisabled,
		`This node's user is disabled. It links again once an admin has run "nexusd user enable".`)
)

// Info is all that management sees of a node.
type Info struct {
	Record
	Status
	Version  string                 `json:"version,omitempty"`
	OS       string                 `json:"os,omitempty"`
	Arch     string                 `json:"arch,omitempty"`
	Tools    []string               `json:"tools"`
	Servers  []catalog.Server       `json:"servers"`
	Rejected []catalog.RejectedTool `json:"set_aside"`
	// User is the name of its user. UserDisabled is set if that is why it is not Enabled.
	User         string `json:"user"`
	UserDisabled bool   `json:"user_disabled,omitempty"`
}

// Info describes the node.
func (n *Node) Info() Info { return n.InfoWith(n.Offer()) }

// InfoWith describes the node as one that makes this offer.
func (n *Node) InfoWith(offer *Offer) Info {
	info := Info{
		n.Record(), n.Link.Status(), offer.Version, offer.OS, offer.Arch, make([]string, len(offer.Tools)),
		offer.Servers, offer.Rejected, n.userName(), n.stored.Load().suspended,
	}
	if info.Online && info.Warning == "" {
		info.Warning = offer.Warning
	}
	for i, tool := range offer.Tools {
		info.Tools[i] = tool.Name
	}
	return info
}

// Summary is what the node itself may know.
func (n *Node) Summary() wire.NodeStatus {
	record, status := n.Record(), n.Link.Status()
	return wire.NodeStatus{
		ID: n.ID, Name: record.Name, Enabled: record.Enabled, Online: status.Online, Transport: status.Transport,
		Warning: status.Warning,
	}
}
