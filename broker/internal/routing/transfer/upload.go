package transfer

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strconv"

	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

// ServeUpload serves UploadPattern. The link is the credential.
func (s *Service) ServeUpload(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Cache-Control", "no-store")
	g, err := s.authorizeUpload(r.PathValue("ticket"), r.PathValue("name"))
	switch {
	case r.Method == http.MethodGet:
		serveUploadPage(w, r, g, err)
		return
	case err != nil:
	case r.Method == http.MethodHead:
		err = serveUploadStatus(w, r, g)
	default:
		u := &upload{service: s, grant: g, w: w, r: r}
		err = s.audited(g, Up, "", &u.received, u.receive)
		if err == nil {
			u.answer()
		}
	}
	if err != nil {
		refuseUpload(w, r, err)
	}
}

func refuseUpload(w http.ResponseWriter, r *http.Request, err error) {
	status, failure := web.Explain(w, r, err)
	switch failure.Code {
	case fault.NotFound: // a stranger's body is not worth reading
		web.JSON(w, status, fault.Body{Error: failure})
		return
	case fault.FileCorrupt:
		status = http.StatusUnprocessableEntity // here the bytes are the client's
	}
	web.EarlyJSON(w, r, status, fault.Body{Error: failure})
}

func (s *Service) authorizeUpload(text, name string) (grant, error) {
	t, ok := openUploadTicket(s.uploadKey, text, name)
	if !ok {
		return grant{}, fault.New(fault.NotFound,
			"This is not an upload link of this broker. Check that it was copied whole.")
	}
	return s.authorize(t, "Call "+wire.UploadTool+" again.")
}

func serveUploadStatus(w http.ResponseWriter, r *http.Request, g grant) error {
	ctx, release := g.bind(r.Context())
	defer release()
	state, err := g.request(ctx, wire.UploadStatusPath, wire.FileRequest{})
	if err != nil {
		return err
	}
	setUploadState(w, state.Received, state.Stored != nil)
	w.Header().Set("Content-Length", strconv.FormatInt(state.Received, 10))
	return nil
}

func setUploadState(w http.ResponseWriter, received int64, complete bool) {
	w.Header().Set("Upload-Offset", strconv.FormatInt(received, 10))
	w.Header().Set("Upload-Complete", "?0")
	if complete {
		w.Header().Set("Upload-Complete", "?1")
	}
}

// upload is one PUT.
type upload struct {
	grant
	service *Service
	w       http.ResponseWriter
	r       *http.Request

	received int64 // of this request
	offset   int64
	stored   *wire.Stored // nil if more of the file is to come
}

func (u *upload) receive() (err error) {
	span, err := readSpan(u.r)
	if err != nil {
		return err
	}
	waiting, release := u.bind(u.r.Context())
	defer release()
	// The body is not read before this, so a client that expects 100 Continue sends nothing in vain.
	file, err := u.service.openWriter(waiting, u.grant, span.start, span.size)
	if err != nil {
		return err
	}
	defer func() {
		u.received, u.offset = file.offset-file.first, file.offset
		file.close(err)
	}()

	// From here on a client that leaves only ends its body: what it has sent is stored, and put in place if it is all.
	ctx, release := u.bind(context.WithoutCancel(u.r.Context()))
	defer release()
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	defer context.AfterFunc(u.r.Context(), func() {
		if cause := context.Cause(u.r.Context()); !errors.Is(cause, context.Canceled) {
			fail(cause) // the broker is stopping
		}
	})()

	body, done := web.StreamBody(ctx, u.w, u.r)
	err = file.send(ctx, fail, clientBody{body})
	done()
	switch {
	case err != nil:
		return err
	case span.end != wire.Unknown && file.offset != span.end:
		return errNotItsRange
	case span.end == span.size:
		u.stored, err = file.commit(ctx)
	}
	return err
}

// clientBody tells a body that was cut from one that has ended.
type clientBody struct{ io.Reader }

func (b clientBody) Read(p []byte) (int, error) {
	n, err := b.Reader.Read(p)
	if err != nil && err != io.EOF { // only io.EOF itself is an end
		err = errClientLeft
	}
	return n, err
}

func (u *upload) answer() {
	setUploadState(u.w, u.offset, u.stored != nil)
	if u.stored == nil {
		web.JSON(u.w, http.StatusAccepted, map[string]any{"ok": true, "received_bytes": u.offset})
		return
	}
	web.LongJSON(u.w, u.r, http.StatusCreated, struct {
		OK bool `json:"ok"`
		*wire.Stored
	}{true, u.stored})
}
