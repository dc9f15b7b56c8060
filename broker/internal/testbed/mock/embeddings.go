package mock

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// Embeddings is an embeddings endpoint for which a few words mean the same.
type Embeddings struct {
	URL   string
	Down  atomic.Bool
	Texts check.Transcript
}

// NewEmbeddings starts an endpoint on any port.
func NewEmbeddings(t *testing.T) *Embeddings {
	return ServeEmbeddings(t, must.Get(net.Listen("tcp", "127.0.0.1:0")))
}

// ServeEmbeddings starts an endpoint on listener.
func ServeEmbeddings(t *testing.T, listener net.Listener) *Embeddings {
	embeddings := &Embeddings{}
	server := &httptest.Server{Listener: listener,
		Config: &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if embeddings.Down.Load() {
				w.WriteHeader(http.StatusServiceUnavailable)
				return
			}
			var data []string
			for i, text := range must.Decode[struct{ Input []string }](string(must.Get(io.ReadAll(r.Body)))).Input {
				fmt.Fprintln(&embeddings.Texts, text)
				count := func(a, b string) int { return 10 * (strings.Count(text, a) + strings.Count(text, b)) }
				data = append(data, fmt.Sprintf(`{"index":%d,"embedding":[%d,%d,1]}`, i, count("automobile", "vehicle"),
					count("feline", "kitten")))
			}
			fmt.Fprintf(w, `{"data":[%s]}`, strings.Join(data, ","))
		})}}
	server.Start()
	t.Cleanup(server.Close)
	embeddings.URL = server.URL
	return embeddings
}
