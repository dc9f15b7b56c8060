// Package transfer moves files from nodes, to nodes and between them, and never stores one. It signs the links that
// allow a transfer. A window carries the chunks of either direction, paced so that calls stay quick.
package transfer

import (
	"context"
	"sync"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/keyring"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/internal/fair"
	"github.com/nexusd/nexusd/internal/fault"
)

// Options are a Service's parts and limits.
type Options struct {
	Fleet       *fleet.Fleet
	Credentials *authn.Registry
	Audit       *audit.Log
	Cluster     *cluster.Cluster
	Log         zerolog.Logger
	Key         []byte
	PublicURL   string
	// PerNode limits a node's transfers in each direction.
	PerNode int
	// Buffer is the memory that all transfers share, in bytes.
	Buffer int64
	// Linger is how long a transfer whose client has left waits for the chunks that are in flight.
	Linger time.Duration
}

// Service signs links, and moves their files.
type Service struct {
	opts      Options
	uploadKey []byte
	budget    budget
	// Resuming a download that failed its check would complete a wrong file.
	corrupt *lru.Cache[string, bool]

	mu     sync.Mutex
	pacers map[route]*pacer
	starts *lru.Cache[startKey, pastStart]
}

// startKey is a route that keeps no removed node in memory.
type startKey struct {
	nodeID    string
	direction Direction
}

// pastStart is the nextStart of a pacer whose last transfer has ended.
type pastStart struct {
	window int64
	at     time.Time
}

// New returns a Service.
func New(opts Options) *Service {
	corrupt, _ := lru.New[string, bool](8192) // fails only for a size below 1
	starts, _ := lru.New[startKey, pastStart](1024)
	s := &Service{
		opts: opts, uploadKey: keyring.Sign(opts.Key, "upload links"), budget: budget{total: opts.Buffer},
		corrupt: corrupt, pacers: map[route]*pacer{}, starts: starts,
	}
	s.servePeers()
	return s
}

// Register adds the routes of links.
func (s *Service) Register(mux *web.Mux) {
	mux.Handle(DownloadPattern, s.ServeDownload)
	mux.Handle("GET "+UploadPattern, s.ServeUpload)
	mux.Handle("PUT "+UploadPattern, s.ServeUpload)
	mux.Handle("POST "+UploadPattern, s.ServeUpload)
}

// Direction says which way a transfer goes. It is also the action of its audit record.
type Direction string

// The directions.
const (
	Down Direction = "download" // from a node
	Up   Direction = "upload"   // to a node
)

// route is one direction of a node's link. The two have their own rates and queues.
type route struct {
	node      *fleet.Node
	direction Direction
}

// Active counts the transfers that are under way. A copy is one in each direction.
func (s *Service) Active(direction Direction) (count int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for r, p := range s.pacers {
		if r.direction == direction {
			count += int(p.transfers.Total())
		}
	}
	return count
}

// join counts a transfer on a route, and returns the pacer that they all share.
func (s *Service) join(ctx context.Context, r route, credential string) (*pacer, error) {
	own, total := s.countElsewhere(ctx, r, credential)
	s.mu.Lock()
	defer s.mu.Unlock()
	p := s.pacers[r]
	if p == nil {
		p = s.newPacer(r)
	}
	own, total = own+p.transfers.Held(credential), total+p.transfers.Total()
	var all fair.Usage
	all.Add(credential, own)
	all.Add(credential+" aside", total-own)
	if !all.Allows(int64(s.opts.PerNode), credential, 1) {
		return nil, fault.New(fault.NodeBusy,
			"The node is serving %d %ss for the credential that obtained this link, and takes no more. "+
				"Try again shortly.",
			own, r.direction)
	}
	p.transfers.Add(credential, 1)
	s.pacers[r] = p
	return p, nil
}

func (s *Service) newPacer(r route) *pacer {
	past, _ := s.starts.Get(startKey{r.node.ID, r.direction})
	if time.Since(past.at) > rememberFor {
		past.window = 0
	}
	p := newPacer(&r.node.Calls, past.window)
	p.toDisk = r.direction == Up
	if link, queues := r.node.Link.(fleet.Queueing); queues {
		p.queueShare = link.QueueShare()
	}
	p.prober, _ = r.node.Link.(fleet.Prober)
	return p
}

func (s *Service) leave(r route, credential string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	p := s.pacers[r]
	p.transfers.Release(credential, 1)
	if p.transfers.Total() == 0 {
		if window, known := p.nextStart(); known {
			s.starts.Add(startKey{r.node.ID, r.direction}, pastStart{window, time.Now()})
		}
		delete(s.pacers, r)
	}
}

// grant is a ticket that is valid now.
type grant struct {
	ticket
	holder *authn.Principal
	node   *fleet.Node
}

// authorize checks a ticket whose signature is good. renew says how to get another.
func (s *Service) authorize(t ticket, renew string) (grant, error) {
	if !time.Now().Before(t.expires) {
		return grant{}, fault.New(fault.Expired, "This link has expired. %s", renew)
	}
	holder, ok := s.opts.Credentials.Lookup(t.holderID)
	if !ok {
		return grant{}, fault.New(fault.Expired, "The token that obtained this link has expired or been revoked.")
	}
	node, err := s.opts.Fleet.Find(t.nodeID)
	if err != nil || !t.allowedTo(holder, node) {
		return grant{}, fault.New(fault.Expired, "The node or tool that made this link is no longer available to it.")
	}
	return grant{t, holder, node}, nil
}

// bind returns a context that also ends when the holder is revoked, or its scope no longer allows the link.
func (g grant) bind(ctx context.Context) (context.Context, context.CancelFunc) {
	return g.holder.BindWhile(ctx, func() bool { return g.allowedTo(g.holder, g.node) })
}

// audited runs a transfer, and records it with the bytes that it has counted in moved by then.
func (s *Service) audited(g grant, direction Direction, via string, moved *int64, run func() error) error {
	record := g.holder.AuditRecord(string(direction), "")
	record.Time, record.Via, record.Node, record.NodeID = time.Now(), via, g.node.Record().Name, g.node.ID
	work := s.opts.Audit.Begin(&record)
	err := run()
	work.End()
	if direction == Up {
		record.RequestBytes = *moved
	} else {
		record.ResultBytes = *moved
	}
	record.Finish(err)
	s.opts.Audit.Add(record)
	return err
}
