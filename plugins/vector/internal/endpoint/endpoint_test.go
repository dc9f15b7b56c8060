package endpoint

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"
)

func TestResolve(t *testing.T) {
	for address, want := range map[string]string{
		"http://host:1":                "http://host:1/v1/embeddings",
		"http://host/":                 "http://host/v1/embeddings",
		"https://host/v1":              "https://host/v1/embeddings",
		"https://host/v1/":             "https://host/v1/embeddings",
		"HTTPS://host/v1/embeddings/":  "https://host/v1/embeddings",
		"https://host/proxy/v1?a=b#id": "https://host/proxy/v1/embeddings?a=b",
		"http://host/api/embed":        "http://host/api/embed",
	} {
		if got, err := Resolve(address); got != want {
			t.Errorf("%s: got %s, %v", address, got, err)
		}
	}
}

func TestEveryShapeOfReplyGivesUnitVectorsInOrder(t *testing.T) {
	for name, reply := range map[string]string{
		"OpenAI": `{"object":"list","data":[{"index":1,"embedding":[0,2]},{"index":0,"embedding":[3,4]}],` +
			`"usage":{}}`,
		"no index":  `{"data":[{"embedding":[3,4]},{"embedding":[0,1e-200]}]}`,
		"Ollama":    `{"model":"m","embeddings":[[3,4],[0,2]]}`,
		"llama.cpp": ` [{"index":1,"embedding":[[0,2]]},{"index":0,"embedding":[[3,4]]}]`,
	} {
		if got, err := parseReply([]byte(reply), 2); fmt.Sprint(got) != "[[0.6 0.8] [0 1]]" {
			t.Errorf("%s: got %v, %v", name, got, err)
		}
	}
	if got, err := parseReply([]byte(`{"embedding":[3,4]}`), 1); fmt.Sprint(got) != "[[0.6 0.8]]" {
		t.Errorf("a single embedding: got %v, %v", got, err)
	}
}

func TestABadReplyIsRefusedWithItsCause(t *testing.T) {
	for reply, cause := range map[string]string{
		`<html>`:                           "not the JSON",
		`{"embeddings":[[1,NaN],[1,1]]}`:   "not the JSON",
		`{"error":"no"}`:                   "check the endpoint's path",
		`{"error":{"message":"no"}}`:       "check the endpoint's path",
		`{"data":[]}`:                      "0 vectors for 2",
		`{"embeddings":[[1]]}`:             "1 vectors for 2",
		`{"embeddings":[[1,null],[1,1]]}`:  "finite",
		`{"embeddings":[[1,1e999],[1,1]]}`: "finite",
		`{"data":[{},{}]}`:                 "finite",
		`{"embeddings":[[],[]]}`:           "empty",
		`{"embeddings":[[0,0],[1,1]]}`:     "zeros",
		`{"embeddings":[[1],[1,1]]}`:       "differ in dimension",
		`{"embeddings":[[[1],[1]],[[1]]]}`: "pooling",
		`[{"index":0,"embedding":[1]},{"index":0,"embedding":[1]}]`:          "index",
		`[{"index":-1,"embedding":[1]},{"index":2,"embedding":[1]}]`:         "index",
		`{"embeddings":[[` + strings.Repeat("1,", maxDimension) + `1],[1]]}`: "more than 16384",
	} {
		if _, err := parseReply([]byte(reply), 2); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%.80s: got %v, want %q", reply, err, cause)
		}
	}
}

func TestRetryAfterIsReadAndCapped(t *testing.T) {
	now := time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	for header, want := range map[string]time.Duration{
		"7": 7 * time.Second, "1e30": maxRetryAfter, "": 0, "-1": 0, "NaN": 0, "soon": 0,
		now.Add(time.Minute).Format(http.TimeFormat): time.Minute, now.Add(-time.Minute).Format(http.TimeFormat): 0,
	} {
		if got := retryAfter(header, now); got != want {
			t.Errorf("%q: got %v, want %v", header, got, want)
		}
	}
	if got := NewBackoff().After(&Failure{retryAfter: time.Minute}); got != time.Minute {
		t.Errorf("the pause is %v", got)
	}
}

func TestAMisbehavingServerIsNamedButNotQuoted(t *testing.T) {
	const key = "sk-secret"
	for cause, handler := range map[string]http.HandlerFunc{
		"Redirects are not followed": func(w http.ResponseWriter, r *http.Request) {
			http.Redirect(w, r, "/"+key, http.StatusTemporaryRedirect)
		},
		"larger than 32 MiB": func(w http.ResponseWriter, _ *http.Request) {
			for spaces := strings.Repeat(" ", 1<<20); ; {
				if _, err := io.WriteString(w, spaces); err != nil {
					return
				}
			}
		},
		"does not speak HTTP": func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body) // so that closing resets nothing
			if conn, _, err := http.NewResponseController(w).Hijack(); err == nil {
				defer conn.Close()
				fmt.Fprintf(conn, "%s\r\n\r\n", r.Header.Get("Authorization"))
			}
		},
	} {
		server := httptest.NewServer(handler)
		_, err := New(Config{URL: server.URL, Key: key, Timeout: time.Minute}).Probe(t.Context())
		if err == nil || !strings.Contains(err.Error(), cause) || strings.Contains(err.Error(), key) {
			t.Errorf("got %v, want %q", err, cause)
		}
		server.Close()
	}
}
