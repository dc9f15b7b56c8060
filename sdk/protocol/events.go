package protocol

import (
	"path"
	"slices"

	pb "github.com/nexusd/nexusd/sdk/pluginv1"
)

// The types of the broker's own events.
const (
	ApprovalWaiting     = "approval.waiting"
	JobFinished         = "job.finished"
	NodeOffline         = "node.offline"
	ServerFailing       = "server.failing"
	ToolChanged         = "tool.changed"
	CertificateExpiring = "certificate.expiring"
	DiskLow             = "disk.low"
)

// BrokerEventTypes describes them.
func BrokerEventTypes() []*pb.EventType {
	return []*pb.EventType{
		{Name: ApprovalWaiting, Description: "A call waits for your approval."},
		{Name: JobFinished, Description: "A long call has ended."},
		{Name: NodeOffline, Description: "A node has gone offline, and has not come back."},
		{Name: ServerFailing, Description: "A node's MCP server is down, or keeps failing."},
		{Name: ToolChanged, Description: "A tool's definition has changed."},
		{Name: CertificateExpiring, Description: "The broker's certificate is near its end."},
		{Name: DiskLow, Description: "The broker's disk is nearly full."},
	}
}

// MaxWaitingEvents bounds the events of one type that wait for a plugin.
const MaxWaitingEvents = 2048

// MaxEventPatterns bounds those of a manifest, or of a subscription.
const MaxEventPatterns = 256

// MatchEvent reports whether one of the patterns, in which * matches any characters, covers a type of event.
func MatchEvent(eventType string, patterns ...string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool {
		matched, _ := path.Match(pattern, eventType) // a malformed pattern matches nothing
		return matched
	})
}
