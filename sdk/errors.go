package sdk

import (
	"context"
	"errors"

	"github.com/nexusd/nexusd/sdk/protocol"
)

// Common codes. A plugin may use any others of capitals, digits and underscores,
// and CallTool also returns those of the broker, such as NODE_OFFLINE.
const (
	InvalidArgument = protocol.InvalidArgument
	Forbidden       = protocol.Forbidden
	NotFound        = protocol.NotFound
	Conflict        = protocol.Conflict
	QuotaExceeded   = protocol.QuotaExceeded
	TooLarge        = protocol.RequestTooLarge
	// DiskFull is a batch that adds data while the broker's disk is nearly full. Nothing was written.
	DiskFull = protocol.DiskFull
	// RateLimited refuses a caller who asks too much, and may try again shortly.
	RateLimited = "RATE_LIMITED"
	// Unavailable is another plugin that is not running.
	Unavailable = protocol.Unavailable
	// Failed is the code of an error that has none.
	Failed = protocol.Failed
)

// Errorf returns an error with a code. A handler's error, with a code or
// without, is shown to its caller.
func Errorf(code, format string, args ...any) error { return protocol.Errorf(code, format, args...) }

// Code returns the code of err, or "" if err is nil.
func Code(err error) string {
	if err == nil {
		return ""
	}
	return coded(err).Code
}

// Message returns the sentence of err, without its code.
func Message(err error) string { return coded(err).Message }

func coded(err error) *protocol.Error {
	if failure, ok := errors.AsType[*protocol.Error](err); ok {
		return failure
	}
	if errors.Is(err, context.Canceled) {
		return &protocol.Error{Code: protocol.Cancelled, Message: "The request was cancelled."}
	}
	return &protocol.Error{Code: Failed, Message: err.Error()}
}
