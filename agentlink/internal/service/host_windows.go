package service

import (
	"context"
	"io"
	"strings"

	"github.com/rs/zerolog"
	"golang.org/x/sys/windows/svc"
	"golang.org/x/sys/windows/svc/eventlog"
)

// Host runs the service's work, and gives it the writer for its log. Only the
// service manager stops it: Go also takes another user's logging off for SIGTERM.
func Host(ctx context.Context, work func(context.Context, io.Writer) error) error {
	events, err := eventlog.Open(name)
	if err != nil {
		return err
	}
	defer events.Close()
	return svc.Run(name, handler{context.WithoutCancel(ctx), work, eventWriter{events}})
}

type handler struct {
	ctx  context.Context
	work func(context.Context, io.Writer) error
	log  eventWriter
}

func (h handler) Execute(
	_ []string, requests <-chan svc.ChangeRequest, status chan<- svc.Status,
) (ownCode bool, code uint32) {
	ctx, cancel := context.WithCancel(h.ctx)
	defer cancel()
	done := make(chan error)
	go func() { done <- h.work(ctx, h.log) }()
	status <- svc.Status{State: svc.Running, Accepts: svc.AcceptStop | svc.AcceptShutdown}
	for {
		select {
		case err := <-done:
			if err != nil {
				_ = h.log.events.Error(eventID, err.Error()) // there is nobody else to tell
				return true, 1
			}
			return false, 0
		case request := <-requests:
			switch request.Cmd {
			case svc.Interrogate:
				status <- request.CurrentStatus
			case svc.Stop, svc.Shutdown:
				status <- svc.Status{State: svc.StopPending, WaitHint: uint32(stopTimeout.Milliseconds())}
				cancel()
			}
		}
	}
}

const eventID = 1

// eventWriter makes each line of the log an event of its level.
type eventWriter struct{ events *eventlog.Log }

func (w eventWriter) Write(line []byte) (int, error) { return w.WriteLevel(zerolog.InfoLevel, line) }

func (w eventWriter) WriteLevel(level zerolog.Level, line []byte) (int, error) {
	report := w.events.Info
	if level == zerolog.WarnLevel {
		report = w.events.Warning
	} else if level > zerolog.WarnLevel {
		report = w.events.Error
	}
	return len(line), report(eventID, strings.TrimSpace(string(line)))
}
