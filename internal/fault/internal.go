package fault

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"regexp"
	"runtime"
	"runtime/debug"

	"github.com/rs/zerolog"
)

// errorID is part of an INTERNAL error's message, so it survives every hop that the message does.
var errorID = regexp.MustCompile(`\berr_[0-9a-f]{12}\b`)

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
