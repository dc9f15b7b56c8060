// Package fault defines the failures that keep their meaning across the link
// and HTTP: a stable code, and a sentence that says what to do next.
package fault

import (
	"errors"
	"fmt"
)

// Code names a kind of failure. Programs may rely on it; messages may change.
type Code string

// The codes. docs/reference.md says what each means for a caller.
const (
	InvalidArgument    Code = "INVALID_ARGUMENT"
	Unauthorized       Code = "UNAUTHORIZED"
	Forbidden          Code = "FORBIDDEN"
	NotApproved        Code = "NOT_APPROVED"
	NotFound           Code = "NOT_FOUND"
	Conflict           Code = "CONFLICT"
	Expired            Code = "EXPIRED"
	RateLimited        Code = "RATE_LIMITED"
	RequestTooLarge    Code = "REQUEST_TOO_LARGE"
	ResultTooLarge     Code = "RESULT_TOO_LARGE"
	InvalidResult      Code = "INVALID_RESULT"
	Cancelled          Code = "CANCELLED"
	Unavailable        Code = "UNAVAILABLE"
	DiskFull           Code = "DISK_FULL"
	Internal           Code = "INTERNAL"
	UnknownTool        Code = "UNKNOWN_TOOL"
	UnknownNode        Code = "UNKNOWN_NODE"
	NodeOffline        Code = "NODE_OFFLINE"
	NodeDisabled       Code = "NODE_DISABLED"
	NodeBusy           Code = "NODE_BUSY"
	OutcomeUnknown     Code = "OUTCOME_UNKNOWN"
	ResultLost         Code = "RESULT_LOST"
	ServerUnavailable  Code = "SERVER_UNAVAILABLE"
	PluginUnavailable  Code = "PLUGIN_UNAVAILABLE"
	FileCorrupt        Code = "FILE_CORRUPT"
	PairingCodeInvalid Code = "PAIRING_CODE_INVALID"
	DuplicateIdentity  Code = "DUPLICATE_IDENTITY"
	VersionMismatch    Code = "VERSION_MISMATCH"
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
