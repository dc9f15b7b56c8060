package upstream

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/lazyregexp"
	"github.com/nexusd/nexusd/internal/mcp"
)

// statusError is an HTTP response other than 2xx.
type statusError struct {
	status int
	// answer is the JSON-RPC error in its body, or nil.
	answer *mcp.Error
	// signIn is set if signing in with OAuth may help.
	signIn bool
}

func (c *httpClient) newStatusError(resp *http.Response, answer *mcp.Error) *statusError {
	return &statusError{resp.StatusCode, answer, c.session.opts.OAuth.NoteChallenge(resp)}
}

func (e *statusError) Error() string {
	text := fmt.Sprintf("it answered HTTP %d %s", e.status, http.StatusText(e.status))
	switch {
	case e.signIn:
		return text + `; sign in with "nexusd mcp authorize NODE SERVER", or check its "headers"`
	case e.isDenial():
		return text + `; check its "headers"`
	}
	return text
}

func (e *statusError) isDenial() bool {
	return e.status == http.StatusUnauthorized || e.status == http.StatusForbidden
}

// statusClientClosed is what some gateways answer when they give up on a request.
const statusClientClosed = 499

// mayHaveRun also covers what gateways answer when a request has taken too long, or has crashed its server.
func (e *statusError) mayHaveRun() bool {
	switch e.status {
	case http.StatusSeeOther, http.StatusRequestTimeout, http.StatusFailedDependency, statusClientClosed:
		return true
	}
	return e.status >= http.StatusInternalServerError
}

// As makes the error a refusal if the server has explained it in JSON-RPC.
func (e *statusError) As(target any) bool {
	refusal, wanted := target.(**mcp.Error)
	if !wanted || e.answer == nil || e.isDenial() {
		return false
	}
	*refusal = e.answer
	return true
}

// NeedsSignIn reports whether an OAuth sign-in may mend err.
func NeedsSignIn(err error) bool {
	failure, ok := errors.AsType[*statusError](err)
	return ok && failure.signIn
}

// rateLimitText stands in for the error code that JSON-RPC lacks.
var rateLimitText = lazyregexp.New(`(?i)rate.?limit|too many requests`)

func isRateLimit(err error) bool {
	if failure, ok := errors.AsType[*statusError](err); ok {
		return failure.status == http.StatusTooManyRequests
	}
	refusal, ok := errors.AsType[*mcp.Error](err)
	return ok && rateLimitText.MatchString(refusal.Message)
}

// isWrongTransport reports whether the first request of one HTTP transport failed as it would at a server of the other.
func isWrongTransport(err error) bool {
	if failure, ok := errors.AsType[*statusError](err); ok {
		return failure.status/100 == 4 && !failure.isDenial() && !isRateLimit(err)
	}
	return errors.Is(err, errNoStream) || errors.Is(err, errSpeaksSSE) || errors.Is(err, errNotJSONRPC)
}

// explain turns the failure of a request over HTTP into what its caller is told, and ends a session that is lost.
func (s *session) explain(ctx context.Context, err error) error {
	failure, isStatus := errors.AsType[*statusError](err)
	if !isStatus {
		_, coded := errors.AsType[*fault.Error](err)
		hasID := s.http != nil && s.http.sessionID.Load() != nil
		if !coded && (!isRefusal(err) || hasID) || errors.Is(err, errMalformed) {
			s.endIfLost(ctx)
		}
		return err
	}
	switch {
	case failure.status == http.StatusRequestEntityTooLarge:
		return fault.New(fault.RequestTooLarge,
			"The request is too large for the tool's MCP server. The call did not run.")
	case !isRateLimit(err) && s.endIfLost(ctx):
		failure.answer = nil // it is about the session, not the request
	case isRefusal(err):
		return failure.answer
	case failure.signIn:
		s.askForSignIn()
	case failure.status == http.StatusBadRequest || failure.status == http.StatusNotFound:
		return fault.New(fault.InvalidArgument,
			"The MCP server refused this request with HTTP %d %s. The call did not run.",
			failure.status, http.StatusText(failure.status))
	}
	if failure.mayHaveRun() {
		return err
	}
	return notRunError{err}
}

// askForSignIn is for a server that demands a token, or more scopes, for only some requests.
func (s *session) askForSignIn() {
	s.opts.OAuth.SetNeeded(true)
	s.opts.history.changed()
}
