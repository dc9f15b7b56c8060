package e2e

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/e2e/fixture"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

func TestOneCallerCannotTakeAllOfAPluginsCallsOrRequests(t *testing.T) {
	t.Parallel()
	const limit = 4096
	w := newWorld(t)
	w.mustInstall(alpha)
	greedy, stranger := w.newToken(api.TokenRequest{Name: "greedy"}), w.as("")
	ctx, leave := context.WithCancel(t.Context())
	var open sync.WaitGroup
	defer open.Wait()
	defer leave()
	const step = 64 // at a time, so that the client shares its connections
	calls, requests := make(chan response, limit+1), make(chan response, limit+1)
	begin := func(count int) {
		for range count {
			open.Go(func() { calls <- greedy.callModern(ctx, "alpha_do", encode(fixture.Request{Do: "wait"})) })
			open.Go(func() { requests <- stranger.doContext(ctx, http.MethodGet, "/alpha/poll", "") })
		}
	}
	for count := step; count < limit; count += step {
		begin(step)
		eventually(t, "what is open", func() bool { return w.ask("waits").text(t) == fmt.Sprint(2*count, " 0") })
	}
	begin(step + 1)
	contains(t, receive(t, calls).body, "RATE_LIMITED", "has 4096 ")
	contains(t, receive(t, requests).body, "RATE_LIMITED", "has 4096 ")
	w.ask("apply", "put k v").text(t)
	equal(t, "the owner's request", w.as(apiToken).get("/alpha/owner/x").status, http.StatusAccepted)

	leave()
	eventually(t, "its share again", func() bool { return greedy.ask("whoami").succeeded() })
}

func TestNoCredentialsCanFillTheApprovalQueueForAnother(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.newNode("n", serving(newGate().tool()))
	ctx, leave := context.WithCancel(t.Context())
	var calls sync.WaitGroup
	defer calls.Wait()
	defer leave()
	held := 0
	for i, share := range []int{64, 32, 16, 8} {
		greedy, refused := w.careful(fmt.Sprint("greedy ", i)), make(chan string, 64+1)
		for range 64 + 1 {
			calls.Go(func() { refused <- greedy.callModern(ctx, "wait", `{"node_id":"n"}`).body })
		}
		for range 64 + 1 - share {
			equal(t, "past its share", strings.Contains(receive(t, refused), "RATE_LIMITED"), true)
		}
		held += share
		w.awaitHeld(held)
	}
	calls.Go(func() { w.careful("other").callModern(ctx, "wait", `{"node_id":"n"}`) })
	equal(t, "the last that waits", w.awaitHeld(held + 1)[held].Who, "other")
}
