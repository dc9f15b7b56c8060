// Package fault defines the one error type that keeps its meaning across the link, plugins
// and HTTP: a stable code, and a sentence that says what to do next.
package fault

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"runtime"
	"runtime/debug"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/internal/lazyregexp"
)

// Code names a kind of failure. Programs may rely on it; messages may change.
type Code string

// The codes. docs/reference/errors.md says what each means for a caller. Plugins and nodes may add their own.
// The constants are untyped because package sdk exports some of them as plain strings.
const (
	InvalidArgument      = "INVALID_ARGUMENT"
	Unauthorized         = "UNAUTHORIZED"
	Forbidden            = "FORBIDDEN"
	NotApproved          = "NOT_APPROVED"
	Refused              = "REFUSED"
	ResultWithheld       = "RESULT_WITHHELD"
	GuardUnavailable     = "GUARD_UNAVAILABLE"
	NotFound             = "NOT_FOUND"
	Conflict             = "CONFLICT"
	Expired              = "EXPIRED"
	RateLimited          = "RATE_LIMITED"
	RequestTooLarge      = "REQUEST_TOO_LARGE"
	ResultTooLarge       = "RESULT_TOO_LARGE"
	InvalidResult        = "INVALID_RESULT"
	Cancelled            = "CANCELLED"
	Unavailable          = "UNAVAILABLE"
	DiskFull             = "DISK_FULL"
	Internal             = "INTERNAL"
	UnknownTool          = "UNKNOWN_TOOL"
	UnknownNode          = "UNKNOWN_NODE"
	NodeOffline          = "NODE_OFFLINE"
	NodeDisabled         = "NODE_DISABLED"
	NodeBusy             = "NODE_BUSY"
	OutcomeUnknown       = "OUTCOME_UNKNOWN"
	ResultLost           = "RESULT_LOST"
	ServerUnavailable    = "SERVER_UNAVAILABLE"
	PluginUnavailable    = "PLUGIN_UNAVAILABLE"
	FileCorrupt          = "FILE_CORRUPT"
	PairingCodeInvalid   = "PAIRING_CODE_INVALID"
	DuplicateIdentity    = "DUPLICATE_IDENTITY"
	VersionMismatch      = "VERSION_MISMATCH"
	QuotaExceeded        = "QUOTA_EXCEEDED"
	ConfirmationRequired = "CONFIRMATION_REQUIRED"
	Failed               = "FAILED"
)

// Error is a failure whose message is fit to show to the caller.
type Error struct {
	Code    Code   `json:"code"`
	Message string `json:"message"`
	// RetryAfter is set when a credential's rate limit has refused a call: in so many seconds it will have room.
	RetryAfter int `json:"retry_after_seconds,omitempty"`
}

// New returns a failure with a formatted message.
func New(code Code, format string, args ...any) *Error {
	return &Error{Code: code, Message: fmt.Sprintf(format, args...)}
}

func (e *Error) Error() string { return string(e.Code) + ": " + e.Message }

// Is reports whether err carries code.
func Is(err error, code Code) bool {
	coded, ok := errors.AsType[*Error](err)
	return ok && coded.Code == code
}

var statuses = map[Code]int{
	InvalidArgument:      http.StatusBadRequest,
	ConfirmationRequired: http.StatusBadRequest,
	Unauthorized:         http.StatusUnauthorized,
	PairingCodeInvalid:   http.StatusUnauthorized,
	Forbidden:            http.StatusForbidden,
	NotApproved:          http.StatusForbidden,
	Refused:              http.StatusForbidden,
	ResultWithheld:       http.StatusForbidden,
	NodeDisabled:         http.StatusForbidden,
	NotFound:             http.StatusNotFound,
	UnknownTool:          http.StatusNotFound,
	UnknownNode:          http.StatusNotFound,
	Conflict:             http.StatusConflict,
	Expired:              http.StatusGone,
	RequestTooLarge:      http.StatusRequestEntityTooLarge,
	RateLimited:          http.StatusTooManyRequests,
	NodeBusy:             http.StatusTooManyRequests,
	Internal:             http.StatusInternalServerError,
	Failed:               http.StatusInternalServerError,
	ResultTooLarge:       http.StatusBadGateway,
	InvalidResult:        http.StatusBadGateway,
	OutcomeUnknown:       http.StatusBadGateway,
	ResultLost:           http.StatusBadGateway,
	FileCorrupt:          http.StatusBadGateway,
	DuplicateIdentity:    http.StatusBadGateway,
	VersionMismatch:      http.StatusBadGateway,
	PluginUnavailable:    http.StatusServiceUnavailable,
	GuardUnavailable:     http.StatusServiceUnavailable,
	Cancelled:            http.StatusServiceUnavailable,
	Unavailable:          http.StatusServiceUnavailable,
	NodeOffline:          http.StatusServiceUnavailable,
	ServerUnavailable:    http.StatusServiceUnavailable,
	QuotaExceeded:        http.StatusInsufficientStorage,
	DiskFull:             http.StatusInsufficientStorage,
}

// Status returns the HTTP status for code, or 0 for a code that a plugin or a node defined.
func Status(code Code) int { return statuses[code] }

// Body is the JSON of a failed HTTP request.
type Body struct {
	OK    bool   `json:"ok"`
	Error *Error `json:"error"`
}

// FromResponse returns the failure that resp reports. An answer in another
// form, such as a proxy's error page, is described by its status.
func FromResponse(resp *http.Response) error {
	var body Body
	if json.NewDecoder(io.LimitReader(resp.Body, 64<<10)).Decode(&body) == nil && body.Error != nil &&
		body.Error.Code != "" {
		return body.Error
	}
	return fmt.Errorf("the server answered %q, which is not a broker's answer; check the address and any proxy in "+
		"front of it", resp.Status)
}

// errorID is part of an INTERNAL error's message, so it survives every hop that the message does.
var errorID = lazyregexp.New(`\berr_[0-9a-f]{12}\b`)

// CodeOf returns the code that a caller gets for err.
func CodeOf(err error) Code {
	if coded, ok := errors.AsType[*Error](err); ok {
		return coded.Code
	}
	if errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
		return Cancelled
	}
	return Internal
}

// Public returns what a caller may learn of err. The text of an uncoded error can hold server
// paths, so it goes to ctx's logger instead, under an id that the caller gets.
func Public(ctx context.Context, err error) *Error {
	coded, isCoded := errors.AsType[*Error](err)
	switch {
	case isCoded && (coded.Code != Internal || errorID.MatchString(coded.Message)):
		return coded
	case isCoded: // from a node or plugin that gave it no id
		return logUnderID(zerolog.Ctx(ctx).Error().Err(err), coded.Message)
	case CodeOf(err) == Cancelled:
		return New(Cancelled, "The request was cancelled.")
	}
	return logUnderID(zerolog.Ctx(ctx).Error().Err(err), "Something failed unexpectedly.")
}

// Recover must be deferred. It turns a panic into an INTERNAL error in *err, and logs it as Public does.
func Recover(ctx context.Context, err *error) {
	if value := recover(); value != nil {
		*err = Panicked(ctx, value)
	}
}

// LogPanic is Recover for work that has nobody to report to.
func LogPanic(ctx context.Context) {
	if value := recover(); value != nil {
		_ = Panicked(ctx, value)
	}
}

// Contain runs work, and returns its panic as an error. Work on anything that a peer sent
// must run under Contain or Recover, since a panic would otherwise end the process.
func Contain(ctx context.Context, work func() error) (err error) {
	defer Recover(ctx, &err)
	return work()
}

// Panicked returns the error for a value that has just been recovered.
func Panicked(ctx context.Context, value any) *Error {
	event := zerolog.Ctx(ctx).Error().Str("panic", DescribePanic(value)).Bytes("stack", debug.Stack())
	return logUnderID(event, "Something crashed, and may have done part of its work.")
}

// DescribePanic returns what may be logged of a recovered value. Only a runtime error is quoted,
// because any other value may hold a call's arguments.
func DescribePanic(value any) string {
	if failure, ok := value.(runtime.Error); ok {
		return failure.Error()
	}
	return fmt.Sprintf("%T", value)
}

// NewID returns an id to put in an INTERNAL error's message, and to log its cause under as error_id.
func NewID() string {
	var random [6]byte
	_, _ = rand.Read(random[:]) // never fails
	return "err_" + hex.EncodeToString(random[:])
}

func logUnderID(cause *zerolog.Event, message string) *Error {
	id := NewID()
	cause.Str("error_id", id).Msg("internal error")
	return New(Internal, "%s The log has the cause under %s.", message, id)
}
