// Package web holds what the broker's HTTP handlers share: bounded reads, paced writes and error responses.
package web

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/internal/fault"
)

// Status returns the HTTP status that stands for a code. One that a node or a plugin made up gets 502.
func Status(code fault.Code) int { return cmp.Or(fault.Status(code), http.StatusBadGateway) }

// JSON answers with value.
func JSON(w http.ResponseWriter, status int, value any) {
	_, _ = w.Write(beginJSON(w, status, value)) // the client has left
}

// LongJSON is JSON for a value that may be large, so a client that stalls is cut off.
func LongJSON(w http.ResponseWriter, r *http.Request, status int, value any) {
	_ = Write(w, r, beginJSON(w, status, value)) // the client has left
}

// drainTimeout bounds how long the body of a request is read after its answer.
const drainTimeout = 10 * time.Second

// EarlyJSON is JSON for a request whose long body may still be arriving. Many HTTP/1 clients read no answer before they
// have sent it all, and would see only a broken connection, so it discards the body for a while.
func EarlyJSON(w http.ResponseWriter, r *http.Request, status int, value any) {
	control := http.NewResponseController(w)
	if r.ProtoMajor != 1 || r.ContentLength == 0 || r.Header.Get("Expect") != "" || control.EnableFullDuplex() != nil {
		JSON(w, status, value)
		return
	}
	// With these, a client that does read has the whole answer, and stops sending.
	w.Header().Set("Content-Length", strconv.Itoa(len(encodeJSON(value))))
	w.Header().Set("Connection", "close")
	JSON(w, status, value)
	_ = control.Flush() // the client has left

	// A read that was interrupted has left its deadline, and has ended the request's context.
	_ = control.SetReadDeadline(time.Time{}) // the client has left
	ctx, cancel := context.WithTimeout(context.WithoutCancel(r.Context()), drainTimeout)
	defer cancel()
	body, done := StreamBody(ctx, w, r)
	defer done()
	_, _ = io.Copy(io.Discard, body) // the answer stands
}

func beginJSON(w http.ResponseWriter, status int, value any) []byte {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Cache-Control", "no-store")
	w.WriteHeader(status)
	return encodeJSON(value)
}

func encodeJSON(value any) []byte {
	var body bytes.Buffer
	encoder := json.NewEncoder(&body)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(value); err != nil {
		panic(err) // every response type can be encoded
	}
	return body.Bytes()
}

// Error answers with what the caller may know of err.
func Error(w http.ResponseWriter, r *http.Request, err error) {
	status, failure := Explain(w, r, err)
	JSON(w, status, fault.Body{Error: failure})
}

// Explain sets the headers that go with err, and logs a cause that the caller
// may not know. The log names the route, because a URL can be a credential.
func Explain(w http.ResponseWriter, r *http.Request, err error) (status int, failure *fault.Error) {
	log := zerolog.Ctx(r.Context()).With().Str("route", r.Pattern).Logger()
	failure = fault.Public(log.WithContext(r.Context()), err)
	status = Status(failure.Code)
	switch status {
	case http.StatusUnauthorized:
		w.Header().Set("WWW-Authenticate", cmp.Or(w.Header().Get("WWW-Authenticate"), `Bearer realm="nexusd"`))
	case http.StatusTooManyRequests, http.StatusServiceUnavailable:
		w.Header().Set("Retry-After", "5")
	}
	return status, failure
}

// Bearer returns the request's bearer token, or "".
func Bearer(r *http.Request) string {
	scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	if !strings.EqualFold(scheme, "Bearer") {
		return ""
	}
	return strings.TrimSpace(token)
}

// Source returns the address that a request came from.
func Source(r *http.Request) netip.Addr {
	source, _ := netip.ParseAddrPort(r.RemoteAddr) // the zero address stands for any other
	return source.Addr().Unmap().WithZone("")
}

// Mux is a ServeMux that can list its routes, so that a test can hold each to a rule.
type Mux struct {
	mux      http.ServeMux
	Patterns []string
	// Actions has "PATTERN do=ACTION" for each thing that a route's forms can do.
	Actions []string
}

// Handle adds a route.
func (m *Mux) Handle(pattern string, handler http.HandlerFunc) {
	m.mux.Handle(pattern, handler)
	m.Patterns = append(m.Patterns, pattern)
}

func (m *Mux) ServeHTTP(w http.ResponseWriter, r *http.Request) { m.mux.ServeHTTP(w, r) }
