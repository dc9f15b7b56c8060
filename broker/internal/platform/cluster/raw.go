package cluster

import (
	"bytes"
	"context"
	"encoding/base64"
	"encoding/json"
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

// rawHeader has a RawMethod's In.
const rawHeader = "Nexusd-Request"

// RawMethod is a Method whose request has raw bytes beside a small In, and whose answer is raw bytes. Each end learns
// their size first, so that it can wait for memory. Each RawMethod has connections of its own, and delays no other.
type RawMethod[In any] string

// RawRequest is what the handler of a RawMethod gets.
type RawRequest[In any] struct {
	From ID
	In   In
	Size int64
	Body io.Reader
	// Answer returns when it no longer needs data. A handler that calls it returns nil.
	Answer func(data []byte)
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
func (m RawMethod[In]) Handle(c *Cluster, handle func(context.Context, RawRequest[In]) error) {
	if c == nil {
		return
	}
	c.mux.HandleFunc("POST /"+string(m), func(w http.ResponseWriter, r *http.Request) {
		request := RawRequest[In]{From: memberOf(*r.TLS), Size: r.ContentLength, Body: r.Body}
		request.Answer = func(data []byte) {
			w.Header().Set("Content-Type", "application/octet-stream")
			w.Header().Set("Content-Length", strconv.Itoa(len(data)))
			_, _ = w.Write(data) // the one that asks sees an answer that is cut short
		}
		err := fault.Contain(r.Context(), func() error {
			in := base64.NewDecoder(base64.RawURLEncoding, strings.NewReader(r.Header.Get(rawHeader)))
			if err := json.NewDecoder(in).Decode(&request.In); err != nil {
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
func (m RawMethod[In]) Ask(
	ctx context.Context, c *Cluster, to ID, in In, body []byte, room func(size int64) ([]byte, error),
) ([]byte, error) {
	p, err := c.reach(ctx, to)
	if err != nil {
		return nil, err
	}
	// net/http keeps connections by host.
	address := "https://" + strings.ReplaceAll(string(m), "/", ".") + "/" + string(m)
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, address, nil)
	if err != nil {
		return nil, err
	}
	encoded, err := json.Marshal(in)
	if err != nil {
		return nil, err
	}
	request.Header.Set(rawHeader, base64.RawURLEncoding.EncodeToString(encoded))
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
		return nil, noAnswer(ctx, err)
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		if coded, ok := fault.FromResponse(response).(*fault.Error); ok { //nolint:errorlint // it is not wrapped
			return nil, coded
		}
		return nil, noAnswer(ctx, io.ErrUnexpectedEOF)
	}
	answer, err := room(max(response.ContentLength, 0))
	if err != nil {
		return nil, err
	}
	if _, err := io.ReadFull(response.Body, answer); err != nil {
		return nil, noAnswer(ctx, err)
	}
	return answer, nil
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
