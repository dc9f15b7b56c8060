// Package script has what the main functions of the scripts' programs share.
package script

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
)

// Roles are helper processes, by name. A program starts one by running itself with that name as the first
// argument. Most roles run until they are killed.
type Roles map[string]func(args []string) error

// Main runs the role that the first argument names, or else run, whose context a signal cancels.
// It exits with status 1 on an error.
func Main(name string, roles Roles, run func(ctx context.Context, args []string) error) {
	if err := dispatch(os.Args[1:], roles, run); err != nil {
		fmt.Fprintln(os.Stderr, name+":", err)
		os.Exit(1)
	}
}

func dispatch(args []string, roles Roles, run func(context.Context, []string) error) error {
	if len(args) > 0 && roles[args[0]] != nil {
		return roles[args[0]](args[1:])
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	// A closed pager must not end the program before its clean-up.
	signal.Ignore(syscall.SIGPIPE)
	err := run(ctx, args)
	if ctx.Err() != nil {
		return errors.New("interrupted")
	}
	return err
}

// Path returns the path of a file in this program's folder, where its shell script has built the other programs.
func Path(name string) string { return filepath.Join(filepath.Dir(os.Args[0]), name) }
