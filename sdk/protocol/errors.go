package protocol

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/nexusd/nexusd/sdk/pluginv1"
)

// The codes that the contract itself uses. A plugin may add its own.
const (
	InvalidArgument = "INVALID_ARGUMENT"
	Unauthorized    = "UNAUTHORIZED"
	Forbidden       = "FORBIDDEN"
	NotFound        = "NOT_FOUND"
	Conflict        = "CONFLICT"
	QuotaExceeded   = "QUOTA_EXCEEDED"
	DiskFull        = "DISK_FULL"
	RequestTooLarge = "REQUEST_TOO_LARGE"
	ResultTooLarge  = "RESULT_TOO_LARGE"
	InvalidResult   = "INVALID_RESULT"
	UnknownTool     = "UNKNOWN_TOOL"
	Unavailable     = "PLUGIN_UNAVAILABLE"
	OutcomeUnknown  = "OUTCOME_UNKNOWN"
	Cancelled       = "CANCELLED"
	Internal        = "INTERNAL"
	Failed          = "FAILED"
)

// Error is a failure with a code, which it keeps across the process boundary.
type Error struct {
	Code    string
	Message string
}

// Errorf returns an Error with a formatted message.
func Errorf(code, format string, args ...any) error {
	return &Error{code, fmt.Sprintf(format, args...)}
}

func (e *Error) Error() string { return e.Code + ": " + e.Message }

// clip bounds a message. A status travels in a header, and the peer hangs up on a huge one.
func clip(message string) string {
	const longest = 4 << 10
	return strings.ToValidUTF8(message[:min(len(message), longest)], "")
}

// GRPCStatus lets a gRPC handler return the error as it is.
func (e *Error) GRPCStatus() *status.Status {
	plain := status.New(codes.Unknown, "")
	if detailed, err := plain.WithDetails(&pb.Error{Code: e.Code, Message: clip(e.Message)}); err == nil {
		return detailed
	}
	return plain
}

var codeForm = regexp.MustCompile(`^[A-Z][A-Z0-9_]{0,63}$`)

// Decode returns the Error that the failure of a call with ctx stands for, or
// ctx's cause if that has ended.
func Decode(ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if coded, ok := errors.AsType[*Error](err); ok {
		return coded
	}
	failure := status.Convert(err)
	for _, detail := range failure.Details() {
		if coded, ok := detail.(*pb.Error); ok && codeForm.MatchString(coded.GetCode()) {
			return &Error{coded.GetCode(), clip(coded.GetMessage())}
		} else if ok {
			return &Error{Failed, clip(coded.GetMessage())}
		}
	}
	switch failure.Code() {
	case codes.ResourceExhausted:
		return Errorf(ResultTooLarge,
			"A message between the plugin and the broker is over the size limit. The call may have run.")
	case codes.Unavailable, codes.Canceled:
		return Errorf(OutcomeUnknown, "The plugin ended during the call. It may have run: check before repeating it.")
	default:
		return Errorf(Failed, "The plugin failed: %.1000s", failure.Message())
	}
}
