package cluster

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/internal/fault"
)

// rawHeader has a RawMethod's In or Out.
const rawHeader = "Nexusd-Value"

// RawMethod is a Method with raw bytes beside a small In and Out. Each end learns their size first, so that it can wait
// for memory. Each RawMethod has connections of its own, and delays no other.
type RawMethod[In, Out any] string

// RawRequest is what the handler of a RawMethod gets.
type RawRequest[In, Out any] struct {
	From ID
	In   In
	Size int64
	Body io.Reader
	// Answer returns when it no longer needs data. A handler that calls it returns nil.
	Answer func(out Out, data []byte)
}

// newRawTransport lets no request or answer that waits for memory hold up the others on its connection.
func newRawTransport(t *http.Transport) *http.Transport {
	t = t.Clone()
	t.HTTP2.MaxReceiveBufferPerStream = 256 << 10
	t.HTTP2.MaxReceiveBufferPerConnection = t.HTTP2.MaxConcurrentStreams * t.HTTP2.MaxReceiveBufferPerStream
	t.HTTP2.MaxReadFrameSize = t.HTTP2.MaxReceiveBufferPerStream
	t.ExpectContinueTimeout = time.Hour
	return t
}

// Handle serves the method on this broker. Of an error, the one that asks gets what fault.Public leaves.
func (m RawMethod[In, Out]) Handle(c *Cluster, handle func(context.Context, RawRequest[In, Out]) error) {
	if c == nil {
		return
	}
	c.mux.HandleFunc("POST /"+string(m), func(w http.ResponseWriter, r *http.Request) {
		request := RawRequest[In, Out]{From: memberOf(*r.TLS), Size: r.ContentLength, Body: r.Body}
		request.Answer = func(out Out, data []byte) {
			setValue(w.Header(), out)
			w.Header().Set("Content-Type", "application/octet-stream")
			w.Header().Set("Content-Length", strconv.Itoa(len(data)))
			_, _ = w.Write(data) // the one that asks sees an answer that is cut short
		}
		err := fault.Contain(r.Context(), func() error {
			if err := getValue(r.Header, &request.In); err != nil {
				return err
			}
			return handle(r.Context(), request)
		})
		if err != nil && r.Context().Err() != nil {
			panic(http.ErrAbortHandler) // this broker is leaving, which is ErrNoAnswer and not the request's failure
		} else if err != nil {
			web.Error(w, r, err)
		}
	})
}

// Ask makes the request of another member, once, and reads the answer into the buffer of that size that room returns.
// It waits until ctx ends, or that member is removed. It never touches body after it has returned.
func (m RawMethod[In, Out]) Ask(
	ctx context.Context, c *Cluster, to ID, in In, body []byte, room func(size int64) ([]byte, error),
) (out Out, answer []byte, err error) {
	p, err := c.reach(ctx, to)
	if err != nil {
		return out, nil, err
	}
	// net/http keeps connections by host.
	address := "https://" + strings.ReplaceAll(string(m), "/", ".") + "/" + string(m)
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, address, nil)
	if err != nil {
		return out, nil, err
	}
	setValue(request.Header, in)
	if len(body) > 0 {
		lent := &lentBytes{data: bytes.NewReader(body)}
		defer lent.takeBack()
		request.Body, request.ContentLength = io.NopCloser(lent), int64(len(body))
	}
	if len(body) > memory.Small {
		request.Header.Set("Expect", "100-continue")
	}
	response, err := p.raw.RoundTrip(request)
	if err != nil {
		return out, nil, noAnswer(ctx, err)
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return out, nil, failureOf(ctx, response)
	}
	if answer, err = room(max(response.ContentLength, 0)); err != nil {
		return out, nil, err
	}
	if _, err := io.ReadFull(response.Body, answer); err != nil {
		return out, nil, noAnswer(ctx, err)
	}
	err = getValue(response.Header, &out)
	return out, answer, err
}

func failureOf(ctx context.Context, response *http.Response) error {
	err := fault.FromResponse(response)
	coded, ok := errors.AsType[*fault.Error](err)
	switch {
	case !ok:
		return noAnswer(ctx, err)
	case *coded == *errNoMember: // also from a broker that is leaving
		return noAnswer(ctx, ErrNotSent)
	}
	return coded
}

func setValue(header http.Header, value any) {
	encoded, _ := json.Marshal(value) // getValue fails without it
	header.Set(rawHeader, base64.RawURLEncoding.EncodeToString(encoded))
}

func getValue(header http.Header, value any) error {
	encoded, err := base64.RawURLEncoding.DecodeString(header.Get(rawHeader))
	return cmp.Or(err, json.Unmarshal(encoded, value))
}

// lentBytes is a request's body, which net/http may go on reading after the request has failed.
type lentBytes struct {
	mu   sync.Mutex
	data *bytes.Reader
}

func (l *lentBytes) Read(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.data == nil {
		return 0, io.ErrClosedPipe
	}
	return l.data.Read(p)
}

func (l *lentBytes) takeBack() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.data = nil
}
