package sdk

import (
	"context"
	"errors"

	"github.com/nexusd/nexusd/internal/fault"
)

// Common codes. A plugin may use any others of capitals, digits and underscores,
// and CallTool also returns those of the broker, such as NODE_OFFLINE.
const (
	InvalidArgument = fault.InvalidArgument
	Forbidden       = fault.Forbidden
	NotFound        = fault.NotFound
	Conflict        = fault.Conflict
	QuotaExceeded   = fault.QuotaExceeded
	TooLarge        = fault.RequestTooLarge
	// DiskFull is a batch that adds data while the broker's disk is nearly full. Nothing was written.
	DiskFull = fault.DiskFull
	// RateLimited refuses a caller who asks too much, and may try again shortly.
	RateLimited = fault.RateLimited
	// Unavailable is another plugin that is not running.
	Unavailable = fault.PluginUnavailable
	// Failed is the code of an error that has none.
	Failed = fault.Failed
)

// Errorf returns an error with a code. A handler's error, with a code or without, is shown to its caller.
func Errorf(code, format string, args ...any) error {
	return fault.New(fault.Code(code), format, args...)
}

// Invalidf is Errorf with the code InvalidArgument.
func Invalidf(format string, args ...any) error { return Errorf(InvalidArgument, format, args...) }

// Code returns the code of err, or "" if err is nil.
func Code(err error) string {
	if err == nil {
		return ""
	}
	return string(asFault(err).Code)
}

// Message returns the sentence of err, without its code.
func Message(err error) string { return asFault(err).Message }

func asFault(err error) *fault.Error {
	if failure, ok := errors.AsType[*fault.Error](err); ok {
		return failure
	}
	if errors.Is(err, context.Canceled) {
		return &fault.Error{Code: fault.Cancelled, Message: "The request was cancelled."}
	}
	return &fault.Error{Code: Failed, Message: err.Error()}
}
