package protocol

import (
	"cmp"
	"context"
	"errors"
	"regexp"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/nexusd/nexusd/internal/fault"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
)

// maxErrorMessage bounds an error's message. A status travels in a header, and the peer hangs up on a huge one.
const maxErrorMessage = 4 << 10

var codePattern = regexp.MustCompile(`^[A-Z][A-Z0-9_]{0,63}$`)

func clip(message string) string {
	return strings.ToValidUTF8(message[:min(len(message), maxErrorMessage)], "")
}

// Encode returns the gRPC status that carries err's code to the other process. An error without a code is unchanged.
func Encode(err error) error {
	coded, ok := errors.AsType[*fault.Error](err)
	if !ok {
		return err
	}
	plain := status.New(codes.Unknown, "")
	detailed, _ := plain.WithDetails(&pb.Error{Code: string(coded.Code), Message: clip(coded.Message)})
	return cmp.Or(detailed, plain).Err() // a code that is not UTF-8 cannot be a detail
}

// Decode returns the coded error for a failed gRPC call, or ctx's cause if ctx has ended.
func Decode(ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if coded, ok := errors.AsType[*fault.Error](err); ok {
		return coded
	}
	failure := status.Convert(err)
	for _, detail := range failure.Details() {
		if coded, ok := detail.(*pb.Error); ok {
			code := coded.GetCode()
			if !codePattern.MatchString(code) {
				code = fault.Failed
			}
			return &fault.Error{Code: fault.Code(code), Message: clip(coded.GetMessage())}
		}
	}
	switch failure.Code() {
	case codes.ResourceExhausted:
		return fault.New(fault.ResultTooLarge,
			"A message between the plugin and the broker is over the size limit. The call may have run.")
	case codes.Unavailable, codes.Canceled:
		return fault.New(fault.OutcomeUnknown,
			"The plugin ended during the call. It may have run: check before repeating it.")
	default:
		return fault.New(fault.Failed, "The plugin failed: %.1000s", failure.Message())
	}
}
