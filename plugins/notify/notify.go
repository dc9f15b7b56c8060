// Package notify is the bundled plugin that tells admins of events, by webhook or through ntfy.
// docs/guides/notify.md is its manual.
package notify

import (
	"context"
	"net/http"

	"github.com/nexusd/nexusd/sdk"
)

// ReceiversPath is where the admins' routes are.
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

	s.addRoutes(p)
	s.addCommands(p)
	s.addPage(p)
	return p
}

func (s *service) addRoutes(p *sdk.Plugin) {
	sdk.AddOperation[sdk.None, ReceiverList](p, sdk.Operation{
		Pattern: "GET " + ReceiversPath, ID: "listReceivers",
		Summary: "List the receivers, without their URLs, and the types of event",
	}, sdk.JSON(func(ctx context.Context, _ sdk.None) (ReceiverList, error) { return s.list(ctx) }))
	sdk.AddOperation[NewReceiver, AddedReceiver](p, sdk.Operation{
		Pattern: "POST " + ReceiversPath, ID: "addReceiver",
		Summary: "Add a receiver; a webhook's secret is shown only now", Required: []string{"name"},
	}, sdk.JSON(s.add))
	sdk.AddOperation[sdk.None, Receiver](p, sdk.Operation{
		Pattern: "DELETE " + ReceiversPath + "/{receiver}", ID: "removeReceiver",
		Summary: "Delete a receiver, by name or id",
	}, forReceiver(s.remove))
	sdk.AddOperation[sdk.None, TestResult](p, sdk.Operation{
		Pattern: "POST " + ReceiversPath + "/{receiver}/test", ID: "testReceiver", Summary: "Send a test notice",
	}, forReceiver(s.test))
}

func forReceiver[Out any](handle func(ctx context.Context, idOrName string) (Out, error)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		sdk.JSON(func(ctx context.Context, _ struct{}) (Out, error) {
			return handle(ctx, r.PathValue("receiver"))
		}).ServeHTTP(w, r)
	})
}
