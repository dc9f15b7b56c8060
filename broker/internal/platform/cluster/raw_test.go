//go:build cluster

package cluster_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"sync"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/fault"
)

func TestRawBytesThatWaitForMemoryHoldUpNoOthers(t *testing.T) {
	t.Parallel()
	members := testbed.NewMembers(t, 2)
	asker, server := members[0].Cluster, members[1].Cluster
	const echo cluster.RawMethod[string, cluster.ID] = "test/echo"
	waiting, proceed := make(chan struct{}), make(chan struct{})
	wait := func() {
		waiting <- struct{}{}
		<-proceed
	}
	echo.Handle(server, func(ctx context.Context, r cluster.RawRequest[string, cluster.ID]) error {
		switch r.In {
		case "request":
			wait()
		case "refused":
			return fault.New(fault.Expired, "gone")
		case "endless":
			waiting <- struct{}{}
			<-ctx.Done()
			return ctx.Err()
		}
		r.Answer(r.From, must.Get(io.ReadAll(r.Body)))
		return nil
	})
	data := testbed.RandomBytes(1 << 20)
	ask := func(what string) error {
		from, answer, err := echo.Ask(t.Context(), asker, server.Self(), what, data, func(size int64) ([]byte, error) {
			if what == "answer" {
				wait()
			}
			return make([]byte, size), nil
		})
		if err == nil && (from != asker.Self() || !bytes.Equal(answer, data)) {
			return errors.New("a wrong answer")
		}
		return err
	}

	var stalled sync.WaitGroup
	for i := range 16 { // more than a connection's window, each way
		stalled.Go(func() { check.Equal(t, "a stalled one", ask([]string{"request", "answer"}[i%2]), nil) })
		check.Receive(t, waiting)
	}
	check.Equal(t, "another", check.Receive(t, testbed.Async(func() error { return ask("é") })), nil)
	close(proceed)
	stalled.Wait()
	check.Equal(t, "a refusal", fault.CodeOf(ask("refused")), fault.Expired)

	cut := testbed.Async(func() error { return ask("endless") })
	check.Receive(t, waiting)
	server.Leave()
	err := check.Receive(t, cut)
	check.Equal(t, "no answer", errors.Is(err, cluster.ErrNoAnswer), true)
	check.Equal(t, "surely not sent", errors.Is(err, cluster.ErrNotSent), false)
}
