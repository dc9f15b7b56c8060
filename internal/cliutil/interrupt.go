package cliutil

import "context"

// Interruptible runs read, which may wait for a terminal or a pipe, and gives up when ctx ends.
// Nothing can interrupt read itself, but the program is then about to exit.
func Interruptible[T any](ctx context.Context, read func() (T, error)) (none T, _ error) {
	var value T
	done := make(chan error, 1)
	go func() {
		var err error
		value, err = read()
		done <- err
	}()
	select {
	case err := <-done:
		return value, err
	case <-ctx.Done():
		return none, context.Cause(ctx)
	}
}
