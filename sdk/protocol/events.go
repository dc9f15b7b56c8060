package protocol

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

// MaxWaitingEvents bounds the events of one type that wait for a plugin.
const MaxWaitingEvents = 2048
