// Package notify is the bundled plugin that tells the owner of events, by webhook or through ntfy.
// docs/guides/notify.md is its manual.
package notify

import (
	"context"
	"net/http"

	"github.com/nexusd/nexusd/sdk"
)

// ReceiversPath is where the owner's routes are.
const ReceiversPath = "/v1/notify/receivers"

// ReceiverList is all receivers, and the types of event that one can ask for.
type ReceiverList struct {
	Receivers  []Receiver      `json:"receivers"`
	EventTypes []sdk.EventType `json:"event_types"`
}

// New returns the plugin.
func New() *sdk.Plugin { return newPlugin(defaultTiming()) }

func newPlugin(t timing) *sdk.Plugin {
	p := sdk.New("notify")
	p.Description = "Tells you of waiting approvals, failures and other events, by webhook or through ntfy."
	s := newService(t)
	p.Run = s.run
	p.OnEvent("*", s.onEvent)

	list := func(ctx context.Context, _ struct{}) (ReceiverList, error) { return s.list(ctx) }
	p.Handle("GET "+ReceiversPath, sdk.JSON(list), sdk.Owner)
	p.Handle("POST "+ReceiversPath, sdk.JSON(s.add), sdk.Owner)
	p.Handle("DELETE "+ReceiversPath+"/{receiver}", forReceiver(s.remove), sdk.Owner)
	p.Handle("POST "+ReceiversPath+"/{receiver}/test", forReceiver(s.test), sdk.Owner)
	s.addPage(p)
	return p
}

func forReceiver[Out any](handle func(ctx context.Context, idOrName string) (Out, error)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		sdk.JSON(func(ctx context.Context, _ struct{}) (Out, error) {
			return handle(ctx, r.PathValue("receiver"))
		}).ServeHTTP(w, r)
	})
}
