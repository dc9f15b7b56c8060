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
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/internal/fault"
)

var errCorrupt = fault.New(fault.FileCorrupt,
	"The bytes from the node do not match the file's SHA-256. Publish it again.")

// ServeDownload serves DownloadPattern. The link is the credential.
func (s *Service) ServeDownload(w http.ResponseWriter, r *http.Request) {
	g, err := s.authorizeDownload(r.PathValue("ticket"), r.PathValue("name"))
	if err != nil {
		web.Error(w, r, err)
		return
	}
	ctx, release := g.bind(r.Context())
	defer release()
	d := &download{service: s, grant: g, response: planResponse(r, g.ticket), w: w, r: r}
	err = s.audited(g, Down, "", &d.written, func() error { return d.serve(ctx) })
	if fault.Is(err, fault.FileCorrupt) {
		s.corrupt.Add(g.nodeID+g.fileID, true)
		noteCorrupt.Gather(context.WithoutCancel(ctx), s.opts.Cluster, g.nodeID+g.fileID)
		s.opts.Log.Warn().Err(err).Str("node", g.node.Record().Name).Msg("download failed its check")
	}
	if err != nil && d.started {
		panic(http.ErrAbortHandler) // so that a cut body cannot pass for a whole one
	}
	if err != nil {
		web.Error(w, r, err)
	}
}

func (s *Service) authorizeDownload(text, name string) (grant, error) {
	t, ok := openTicket(s.opts.Key, text, name)
	if !ok {
		return grant{}, fault.New(fault.NotFound,
			"This is not a download link of this broker. Check that it was copied whole.")
	}
	g, err := s.authorize(t, "Publish the file again.")
	if err == nil && s.corrupt.Contains(t.nodeID+t.fileID) {
		err = errCorrupt
	}
	return g, err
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

var errClientLeft = fault.New(fault.Cancelled, "The client left, or stalled.")

// download is one response with a file.
type download struct {
	grant
	service  *Service
	response *response
	w        http.ResponseWriter
	r        *http.Request
	started  bool // the header has gone
	written  int64
	digest   hash.Hash // nil for a part of the file
}

func (d *download) serve(ctx context.Context) error {
	if d.response.start == 0 && d.response.end == d.size {
		d.digest = sha256.New()
	}
	if d.r.Method != http.MethodHead && d.response.end > d.response.start {
		return d.stream(ctx)
	}
	if err := d.node.Link.ReadFile(ctx, d.at(0), nil, false); err != nil {
		return err
	}
	if d.size == 0 {
		return d.deliver(nil)
	}
	d.response.sendHeader(d.w)
	return nil
}

func (d *download) stream(ctx context.Context) (err error) {
	file, err := d.service.openReader(ctx, d.grant, d.response.start, d.response.end)
	if err != nil {
		return err
	}
	defer func() { file.close(err) }()
	file.digest = d.digest
	for {
		data, err := file.next()
		if err == nil {
			err = d.deliver(data)
		}
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
}

// deliver holds back a file's last chunk unless the whole has the right SHA-256.
func (d *download) deliver(data []byte) error {
	last := d.written+int64(len(data)) == d.size
	if last && d.digest != nil && [sha256.Size]byte(d.digest.Sum(nil)) != d.ticket.digest {
		return errCorrupt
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
