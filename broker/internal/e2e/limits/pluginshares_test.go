package limits

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/fixture"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestOneCallerCannotTakeAllOfAPluginsCallsOrRequests(t *testing.T) {
	testbed.NeedsOneBroker(t, "its 8,192 open requests are more than the balancer takes")
	t.Parallel()
	const limit = 4096
	b := testbed.NewBroker(t)
	b.Install(testbed.Alpha)
	greedy := b.NamedToken("greedy")
	anonymous := b.WithToken("")
	ctx, leave := context.WithCancel(t.Context())
	var open sync.WaitGroup
	defer open.Wait()
	defer leave()
	const step = 64 // at a time, so that the client shares its connections
	calls := make(chan testbed.Response, limit+1)
	requests := make(chan testbed.Response, limit+1)
	begin := func(count int) {
		for range count {
			open.Go(func() { calls <- greedy.CallModern(ctx, "alpha_do", must.Encode(fixture.Request{Do: "wait"})) })
			open.Go(func() { requests <- anonymous.DoContext(ctx, http.MethodGet, "/alpha/poll", "") })
		}
	}
	for count := step; count < limit; count += step {
		begin(step)
		check.Eventually(t,
			"what is open", func() bool { return b.CallAlpha("waits").Text(t) == fmt.Sprint(2*count, " 0") })
	}
	begin(step + 1)
	check.Contains(t, check.Receive(t, calls).Body, "RATE_LIMITED", "has 4096 ")
	check.Contains(t, check.Receive(t, requests).Body, "RATE_LIMITED", "has 4096 ")
	b.CallAlpha("apply", "put k v").Text(t)
	check.Equal(t, "the owner's request",
		b.WithToken(testbed.APIToken).Get("/alpha/owner/x").Status, http.StatusAccepted)

	leave()
	check.Eventually(t, "its share again", func() bool { return greedy.CallAlpha("whoami").Succeeded() })
}

func TestNoCredentialsCanFillTheApprovalQueueForAnother(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewNode("n", testbed.WithTools(mock.NewGate().Tool()))
	ctx, leave := context.WithCancel(t.Context())
	var calls sync.WaitGroup
	defer calls.Wait()
	defer leave()
	held := 0
	for i, share := range []int{64, 32, 16, 8} {
		greedy := b.NewApprovalToken(fmt.Sprint("greedy ", i))
		refused := make(chan string, 64+1)
		for range 64 + 1 {
			calls.Go(func() { refused <- greedy.CallModern(ctx, "wait", `{"node_id":"n"}`).Body })
		}
		for range 64 + 1 - share {
			check.Equal(t, "past its share", strings.Contains(check.Receive(t, refused), "RATE_LIMITED"), true)
		}
		held += share
		b.AwaitApprovals(held)
	}
	calls.Go(func() { b.NewApprovalToken("other").CallModern(ctx, "wait", `{"node_id":"n"}`) })
	check.Equal(t, "the last that waits", b.AwaitApprovals(held + 1)[held].Who, "other")
}
