package servers

import (
	"fmt"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestOpenQuestionsAreLimitedPerCredential(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewFullNode(behindFilter(t, mock.NewFullServer(true), unfiltered))
	greedy := b.NamedToken("greedy")
	ask := func(c testbed.Client) string { return callRound(c, "ask", `{"node_id":"n"}`, "").body }
	for range 4 {
		var asked []<-chan string
		for range 64 {
			asked = append(asked, testbed.Async(func() string { return ask(greedy) }))
		}
		for _, body := range asked {
			check.Contains(t, check.Receive(t, body), "input_required")
		}
	}
	check.Contains(t, ask(greedy), "wait for answers")
	check.Contains(t, ask(b.Client), "input_required")
}

func TestSubscriptionsAreLimitedPerCredential(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewFullNode(mock.StdioServer("s", "full-legacy"))
	subscribe := func(c testbed.Client, prefix string, count int) (taken int) {
		var uris []string
		for i := range count {
			uris = append(uris, fmt.Sprintf("page://%s-%d", prefix, i))
		}
		told := c.AtServer("n", "s").Listen(`{"resourceSubscriptions":` + must.Encode(uris) + `}`)
		told.Await(t, "acknowledged")
		return strings.Count(told.String(), "page://")
	}
	greedy := b.NamedToken("greedy")
	for i := range 4 {
		check.Equal(t, "within its share", subscribe(greedy, fmt.Sprint(i), 256), 256)
	}
	check.Equal(t, "past it", subscribe(greedy, "more", 10), 0)
	check.Equal(t, "those that it has already", subscribe(greedy, "0", 10), 10)
	check.Equal(t, "another's", subscribe(b.Client, "other", 256), 256)
}
