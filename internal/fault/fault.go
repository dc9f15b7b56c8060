// Package fault defines the one error type that keeps its meaning across the link, plugins
// and HTTP: a stable code, and a sentence that says what to do next.
package fault

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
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
