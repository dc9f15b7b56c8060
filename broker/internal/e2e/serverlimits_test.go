package e2e

import (
	"fmt"
	"strings"
	"testing"
)

func TestOneCredentialsOpenQuestionsLeaveRoomForAnothers(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.newRichNode(behindFilter(t, newRichServer(true), unfiltered))
	greedy, ask := w.named("greedy"), func(c client) string { return c.round("ask", `{"node_id":"n"}`, "").body }
	for range 4 {
		var asked []<-chan string
		for range 64 {
			asked = append(asked, async(func() string { return ask(greedy) }))
		}
		for _, body := range asked {
			contains(t, receive(t, body), "input_required")
		}
	}
	contains(t, ask(greedy), "wait for answers")
	contains(t, ask(w.client), "input_required")
}

func TestOneCredentialsSubscriptionsLeaveRoomForAnothers(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.newRichNode(child("s", "rich-legacy"))
	subscribe := func(c client, prefix string, count int) (taken int) {
		var uris []string
		for i := range count {
			uris = append(uris, fmt.Sprintf("page://%s-%d", prefix, i))
		}
		told := c.at("n", "s").listen(`{"resourceSubscriptions":` + encode(uris) + `}`)
		told.await(t, "acknowledged")
		return strings.Count(told.String(), "page://")
	}
	greedy := w.named("greedy")
	for i := range 4 {
		equal(t, "within its share", subscribe(greedy, fmt.Sprint(i), 256), 256)
	}
	equal(t, "past it", subscribe(greedy, "more", 10), 0)
	equal(t, "those that it has already", subscribe(greedy, "0", 10), 10)
	equal(t, "another's", subscribe(w.client, "other", 256), 256)
}
