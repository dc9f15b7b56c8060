package endpoint

import (
	"bytes"
	"cmp"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"net"
	"net/http"
	"strconv"
	"syscall"
	"time"

	"github.com/cenkalti/backoff/v5"
	"gonum.org/v1/gonum/floats"

	"github.com/nexusd/nexusd/sdk/textutil"
)

const (
	// maxDimension keeps the largest batch of vectors within one write to storage.
	maxDimension = 16384

	initialBackoff = 250 * time.Millisecond
	maxBackoff     = 15 * time.Second
	maxRetryAfter  = 2 * time.Minute
)

type entry struct {
	Index     *int            `json:"index"`
	Embedding json.RawMessage `json:"embedding"`
}

// parseReply returns the vectors in the order of the inputs. Its errors quote nothing of the reply.
func parseReply(reply []byte, count int) ([][]float32, error) {
	entries, err := entriesOf(reply)
	if err != nil {
		return nil, errors.New("it is not the JSON of an embeddings API")
	}
	if len(entries) == 0 && hasError(reply) { // as LM Studio answers a path that it does not know
		return nil, errors.New("it is an error message; check the endpoint's path and the model's name")
	}
	if len(entries) != count {
		return nil, fmt.Errorf("it has %d vectors for %d texts", len(entries), count)
	}
	vectors := make([][]float32, count)
	dimension := 0
	for position, e := range entries {
		if e.Index != nil {
			position = *e.Index
		}
		if position < 0 || position >= count || vectors[position] != nil {
			return nil, errors.New("an index is repeated or out of range")
		}
		if vectors[position], err = unitVector(e.Embedding); err != nil {
			return nil, err
		}
		dimension = cmp.Or(dimension, len(vectors[position]))
		if len(vectors[position]) != dimension {
			return nil, errors.New("its vectors differ in dimension")
		}
	}
	return vectors, nil
}

func hasError(reply []byte) bool {
	var failed struct{ Error any } // a string or an object
	return json.Unmarshal(reply, &failed) == nil && failed.Error != nil
}

func entriesOf(reply []byte) (entries []entry, err error) {
	if bytes.HasPrefix(bytes.TrimSpace(reply), []byte("[")) { // llama.cpp's own route
		err = json.Unmarshal(reply, &entries)
		return entries, err
	}
	var shapes struct {
		Data       []entry           `json:"data"`       // OpenAI, and /v1 of the others
		Embeddings []json.RawMessage `json:"embeddings"` // Ollama's own route
		Embedding  json.RawMessage   `json:"embedding"`  // older servers, for one text
	}
	if err := json.Unmarshal(reply, &shapes); err != nil || len(shapes.Data) > 0 {
		return shapes.Data, err
	}
	for _, embedding := range shapes.Embeddings {
		entries = append(entries, entry{Embedding: embedding})
	}
	if len(entries) == 0 && shapes.Embedding != nil {
		entries = []entry{{Embedding: shapes.Embedding}}
	}
	return entries, nil
}

func unitVector(embedding json.RawMessage) ([]float32, error) {
	var rows []json.RawMessage
	if bytes.Count(embedding, []byte("[")) > 1 && json.Unmarshal(embedding, &rows) == nil {
		if len(rows) != 1 {
			return nil, errors.New("it has a vector for each token; turn on the server's pooling")
		}
		embedding = rows[0]
	}
	if bytes.Count(embedding, []byte(",")) >= maxDimension {
		return nil, fmt.Errorf("a vector has more than %d dimensions", maxDimension)
	}
	// Servers write NaN as null, which encoding/json would take for zero.
	var numbers []float64
	if bytes.Contains(embedding, []byte("null")) || json.Unmarshal(embedding, &numbers) != nil {
		return nil, errors.New("a vector is not a list of finite numbers")
	}
	length := floats.Norm(numbers, 2)
	if length == 0 || math.IsInf(length, 0) {
		return nil, errors.New("a vector is empty, all zeros or too long to measure")
	}
	vector := make([]float32, len(numbers))
	for i, number := range numbers {
		vector[i] = float32(number / length)
	}
	return vector, nil
}

// Kind says what to do about a Failure.
type Kind int

// The kinds of failure.
const (
	// Down would fail any call.
	Down Kind = iota
	// Timeout got no answer in time.
	Timeout
	// RateLimited asks for fewer calls.
	RateLimited
	// Refused would fail again with the same texts.
	Refused
	// Suspect may be due to the texts, or to the endpoint.
	Suspect
)

// Failure is a call that gave no result. Endpoints echo keys and texts, so its message quotes nothing from the reply.
type Failure struct {
	Kind       Kind
	message    string
	retryAfter time.Duration
}

func (f *Failure) Error() string { return f.message }

func failure(kind Kind, format string, args ...any) *Failure {
	return &Failure{Kind: kind, message: fmt.Sprintf(format, args...)}
}

// Is reports whether err is a Failure of this kind.
func Is(err error, kind Kind) bool {
	f, ok := errors.AsType[*Failure](err)
	return ok && f.Kind == kind
}

func connectionFailure(err error) *Failure {
	cause := "the connection broke, or does not speak HTTP"
	var errno syscall.Errno
	switch {
	case errors.As(err, &errno):
		cause = errno.Error()
	case errors.As(err, new(*net.DNSError)):
		cause = "its host name was not found"
	case errors.As(err, new(*tls.CertificateVerificationError)):
		cause = "its TLS certificate is not trusted, or not for this name"
	case errors.Is(err, http.ErrSchemeMismatch):
		cause = "it speaks http, not https"
	}
	return failure(Down, "The endpoint cannot be reached: %s.", cause)
}

// tooLong is how llama.cpp and Ollama word a 500 that is the text's fault.
var tooLong = textutil.NewRegexp(`(?i)too (large|long)|context (length|size)`)

func unusable(cause error) *Failure {
	return failure(Suspect, "The endpoint's reply cannot be used: %v.", cause)
}

func statusFailure(response *http.Response, explanation []byte, api api) *Failure {
	kind, advice := Down, "Its own log may say why."
	switch status := response.StatusCode; {
	case status == http.StatusBadRequest, status == http.StatusRequestEntityTooLarge,
		status == http.StatusUnprocessableEntity:
		kind, advice = Refused, "It refuses the text, or the model's name."
	case status == http.StatusInternalServerError && tooLong.Match(explanation):
		kind, advice = Refused, "The text is too long for it."
	case status == http.StatusInternalServerError:
		kind = Suspect
	case status == http.StatusTooManyRequests:
		kind, advice = RateLimited, "Its rate limit or quota is used up."
	case status == http.StatusUnauthorized, status == http.StatusForbidden:
		advice = "Check " + api.prefix + "api_key."
	case status == http.StatusNotFound, status == http.StatusMethodNotAllowed:
		advice = "Check the endpoint's path and the model's name."
	case status == http.StatusNotImplemented:
		advice = "Check that the server and the model offer " + api.offers + "."
	case status/100 == 3:
		advice = "Redirects are not followed; set " + api.prefix + "endpoint to the final URL."
	}
	f := failure(kind, "The endpoint answered with HTTP %d. %s", response.StatusCode, advice)
	f.retryAfter = retryAfter(response.Header.Get("Retry-After"), time.Now())
	return f
}

func retryAfter(header string, now time.Time) time.Duration {
	var seconds float64
	if date, err := http.ParseTime(header); err == nil {
		seconds = date.Sub(now).Seconds()
	} else if number, err := strconv.ParseFloat(header, 64); err == nil && number > 0 {
		seconds = number
	}
	return time.Duration(max(0, min(seconds, maxRetryAfter.Seconds())) * float64(time.Second))
}

// Backoff spaces out the attempts of one goroutine.
type Backoff struct{ *backoff.ExponentialBackOff }

// NewBackoff starts at the shortest pause.
func NewBackoff() Backoff {
	retry := backoff.NewExponentialBackOff()
	retry.InitialInterval, retry.MaxInterval = initialBackoff, maxBackoff
	return Backoff{retry}
}

// After returns how long to wait after err: longer each time, and as long as the endpoint asked.
func (b Backoff) After(err error) time.Duration {
	if f, ok := errors.AsType[*Failure](err); ok {
		return max(b.NextBackOff(), f.retryAfter)
	}
	return b.NextBackOff()
}
