package transfer

import (
	"context"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"hash"
	"io"
	"maps"
	"mime"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

// Options are a Service's parts and limits.
type Options struct {
	Fleet       *fleet.Fleet
	Credentials *authn.Registry
	Audit       *audit.Log
	Log         zerolog.Logger
	Key         []byte
	PublicURL   string
	PerNode     int
	// Buffer is the memory that all downloads share, in bytes.
	Buffer int64
	// Linger is how long a download whose client has left waits for the reads that it had sent.
	Linger time.Duration
}

// Service signs and serves download links.
type Service struct {
	opts   Options
	budget budget
	// Resuming a download that failed its check would complete a wrong file.
	corrupt *lru.Cache[string, bool]

	mu     sync.Mutex
	pacers map[*fleet.Node]*pacer
}

// New returns a Service.
func New(opts Options) *Service {
	corrupt, _ := lru.New[string, bool](8192) // fails only for a size below 1
	return &Service{opts: opts, budget: budget{total: opts.Buffer}, corrupt: corrupt, pacers: map[*fleet.Node]*pacer{}}
}

var errCorrupt = fault.New(fault.FileCorrupt,
	"The bytes from the node do not match the file's SHA-256. Publish it again.")

// ServeHTTP serves Pattern. The link is the credential.
func (s *Service) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	t, holder, node, err := s.authorize(r)
	if err != nil {
		web.Error(w, r, err)
		return
	}
	record := audit.Record{
		Time: time.Now(), Who: holder.Name, WhoID: holder.ID, Action: "download", Node: node.Record().Name,
		NodeID: node.ID,
	}
	ctx, release := holder.BindWhile(r.Context(), func() bool { return t.allowedTo(holder, node) })
	defer release()
	d := &download{service: s, ticket: t, node: node, response: planResponse(r, t), w: w, r: r}
	work := s.opts.Audit.Begin(&record)
	err = d.serve(ctx)
	work.End()
	record.ResultBytes = d.written
	record.Finish(err)
	s.opts.Audit.Add(record)
	if fault.Is(err, fault.FileCorrupt) {
		s.corrupt.Add(t.nodeID+t.fileID, true)
		s.opts.Log.Warn().Err(err).Str("node", record.Node).Msg("download failed its check")
	}
	if err != nil && d.started {
		panic(http.ErrAbortHandler) // so that a cut body cannot pass for a whole one
	}
	if err != nil {
		web.Error(w, r, err)
	}
}

func (s *Service) authorize(r *http.Request) (t ticket, holder *authn.Principal, node *fleet.Node, err error) {
	t, ok := openTicket(s.opts.Key, r.PathValue("ticket"), r.PathValue("name"))
	if !ok {
		return t, nil, nil, fault.New(fault.NotFound,
			"This is not a download link of this broker. Check that it was copied whole.")
	}
	if !time.Now().Before(t.expires) {
		return t, nil, nil, fault.New(fault.Expired, "This link has expired. Publish the file again.")
	}
	holder, ok = s.opts.Credentials.Lookup(t.holderID)
	if !ok {
		return t, nil, nil, fault.New(fault.Expired, "The token that obtained this link has expired or been revoked.")
	}
	if node, err = s.opts.Fleet.Find(t.nodeID); err != nil || !t.allowedTo(holder, node) {
		return t, nil, nil, fault.New(fault.Expired,
			"The node or tool that published this file is no longer available to this link.")
	}
	if s.corrupt.Contains(t.nodeID + t.fileID) {
		return t, nil, nil, errCorrupt
	}
	return t, holder, node, nil
}

// Active counts the downloads that are under way.
func (s *Service) Active() (count int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, p := range s.pacers {
		count += int(p.downloads.Total())
	}
	return count
}

// join counts a download from node, and returns the pacer that they all share.
func (s *Service) join(node *fleet.Node, credential string) (*pacer, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	p := s.pacers[node]
	if p == nil {
		p = newPacer(&node.Calls)
		if link, queues := node.Link.(fleet.Queueing); queues {
			p.queueShare = link.QueueShare()
		}
		s.pacers[node] = p
	}
	if !p.downloads.Take(int64(s.opts.PerNode), credential, 1) {
		return nil, fault.New(fault.NodeBusy,
			"The node is serving %d downloads for the credential that obtained this link, and takes no more. "+
				"Try again shortly.",
			p.downloads.Held(credential))
	}
	return p, nil
}

func (s *Service) leave(node *fleet.Node, credential string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	downloads := &s.pacers[node].downloads
	downloads.Release(credential, 1)
	if downloads.Total() == 0 {
		delete(s.pacers, node)
	}
}

// response is an answer whose headers are decided but not yet sent.
type response struct {
	header     http.Header
	status     int
	start, end int64 // the bytes of the file that make its body
}

func (p *response) Header() http.Header            { return p.header }
func (p *response) WriteHeader(status int)         { p.status = status }
func (p *response) Write(body []byte) (int, error) { return len(body), nil }

func (p *response) sendHeader(w http.ResponseWriter) {
	maps.Copy(w.Header(), p.header)
	w.WriteHeader(p.status)
}

// planResponse lets net/http evaluate Range and the preconditions, by asking it for
// the HEAD of the same request and noting where it seeks.
func planResponse(r *http.Request, t ticket) *response {
	p := &response{header: http.Header{
		"Content-Type":            {t.mimeType},
		"Content-Disposition":     {mime.FormatMediaType("attachment", map[string]string{"filename": t.name})},
		"Etag":                    {`"` + hex.EncodeToString(t.digest[:]) + `"`},
		"Repr-Digest":             {"sha-256=:" + base64.StdEncoding.EncodeToString(t.digest[:]) + ":"},
		"Cache-Control":           {"private, no-store, no-transform"},
		"Content-Security-Policy": {"default-src 'none'; sandbox"},
		"Referrer-Policy":         {"no-referrer"},
		"X-Content-Type-Options":  {"nosniff"},
		"X-Accel-Buffering":       {"no"},
	}}
	head := r.Clone(r.Context())
	head.Method = http.MethodHead
	if strings.Contains(head.Header.Get("Range"), ",") {
		head.Header.Del("Range") // several ranges get the whole file
	}
	file := io.NewSectionReader(nil, 0, t.size)
	http.ServeContent(p, head, "", time.Time{}, file)
	if p.status == http.StatusOK || p.status == http.StatusPartialContent {
		length, _ := strconv.ParseInt(p.header.Get("Content-Length"), 10, 64)
		p.start, _ = file.Seek(0, io.SeekCurrent)
		p.end = p.start + length
	}
	return p
}

var errClientLeft = fault.New(fault.Cancelled, "The client left, or stopped reading.")

// download is one response with a file. It keeps several chunk reads in flight, and writes them to the client in order.
type download struct {
	service  *Service
	ticket   ticket
	node     *fleet.Node
	response *response
	w        http.ResponseWriter
	r        *http.Request
	started  bool // the header has gone
	written  int64

	flow    *flow
	digest  hash.Hash // nil for a part of the file
	next    int64     // the first byte that has not been asked for
	queue   []*chunk
	held    int64 // bytes of the queue's buffers
	readers sync.WaitGroup
}

type chunk struct {
	buffer *[]byte
	data   []byte
	done   chan error
}

func (d *download) serve(ctx context.Context) error {
	if d.response.start == 0 && d.response.end == d.ticket.size {
		d.digest = sha256.New()
	}
	if d.r.Method != http.MethodHead && d.response.end > d.response.start {
		return d.stream(ctx)
	}
	if err := d.node.Link.ReadFile(ctx, d.ticket.at(0), nil, false); err != nil {
		return err
	}
	if d.ticket.size == 0 {
		return d.deliver(nil)
	}
	d.response.sendHeader(d.w)
	return nil
}

func (d *download) stream(ctx context.Context) (err error) {
	credential := d.ticket.holderID
	pacer, err := d.service.join(d.node, credential)
	if err != nil {
		return err
	}
	defer d.service.leave(d.node, credential)
	if !d.service.budget.admit(credential) {
		return fault.New(fault.RateLimited,
			"The broker is serving as many downloads as --download-buffer allows. Try again shortly.")
	}
	defer d.service.budget.release(credential)

	reading, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer func() {
		// The node sends what was asked for even if the client has left. Until that has come, the download
		// stays counted, or a client could queue any amount ahead of others by leaving again and again.
		if errors.Is(err, errClientLeft) || errors.Is(err, context.Canceled) {
			defer time.AfterFunc(d.service.opts.Linger, cancel).Stop()
		} else {
			cancel()
		}
		d.readers.Wait()
		for len(d.queue) > 0 {
			d.discardHead()
		}
	}()
	d.flow = newFlow(pacer, credential)
	d.next = d.response.start
	for d.prefetch(reading); len(d.queue) > 0; d.prefetch(reading) {
		head := d.queue[0]
		select {
		case err = <-head.done:
		case <-ctx.Done():
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if err == nil {
			err = d.deliver(head.data)
		}
		if err != nil {
			return err
		}
		d.flow.consumed(len(head.data))
		d.discardHead()
	}
	return nil
}

// prefetch starts as many reads as the pacer and the budget allow, and at least one.
func (d *download) prefetch(ctx context.Context) {
	allowance, size := d.flow.allowance()
	for d.next < d.response.end && (d.held == 0 || d.held+size/2 <= allowance) {
		for !d.service.budget.resize(d.ticket.holderID, d.held, d.held+size) {
			size /= 2
			if size < wire.MinChunk {
				return
			}
		}
		c := &chunk{buffer: getBuffer(size), done: make(chan error, 1)}
		offset := d.next
		d.next = min(offset+size-offset%wire.MinChunk, d.response.end)
		c.data = (*c.buffer)[:d.next-offset]
		d.queue = append(d.queue, c)
		d.held += size
		ahead := d.flow.readStarted(len(c.data))
		start := time.Now()
		underWay := d.started
		d.readers.Go(func() {
			err := fault.Contain(ctx, func() error {
				return d.node.Link.ReadFile(ctx, d.ticket.at(offset), c.data, underWay)
			})
			d.flow.readFinished(sample{len(c.data), ahead, time.Since(start)}, err == nil)
			c.done <- err
		})
	}
}

func (d *download) discardHead() {
	buffer := d.queue[0].buffer
	size := int64(len(*buffer))
	d.service.budget.resize(d.ticket.holderID, d.held, d.held-size)
	d.queue[0] = nil
	d.queue = d.queue[1:]
	d.held -= size
	putBuffer(buffer)
}

// deliver holds back a file's last chunk unless the whole has the right SHA-256.
func (d *download) deliver(data []byte) error {
	if d.digest != nil {
		d.digest.Write(data)
		last := d.written+int64(len(data)) == d.ticket.size
		if last && [sha256.Size]byte(d.digest.Sum(nil)) != d.ticket.digest {
			return errCorrupt
		}
	}
	if !d.started {
		d.started = true
		d.response.sendHeader(d.w)
	}
	if web.Write(d.w, d.r, data) != nil {
		return errClientLeft
	}
	d.written += int64(len(data))
	return nil
}
