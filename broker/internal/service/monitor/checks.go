package monitor

import (
	"crypto/x509"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/nexusd/nexusd/broker/internal/core/event"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/store/badger"
	"github.com/nexusd/nexusd/broker/internal/service/doctor"
	"github.com/nexusd/nexusd/internal/diag"
	"github.com/nexusd/nexusd/sdk/protocol"
)

const (
	// settled is how long a condition must stay away before its return is news.
	settled = 10 * time.Minute
	daily   = 24 * time.Hour
)

type yield = func(key string, describe func() event.Event) bool

// aboutNode keeps the news of a personal node to its user.
func aboutNode(node *fleet.Node, text string) event.Event {
	return event.Event{
		Text: text, Path: "/console/nodes/" + node.ID, PrivateTo: node.Record().Space(),
		Details: map[string]string{"node": node.Record().Name, "node_id": node.ID},
	}
}

// OfflineNodes finds the enabled nodes that have been offline for a while, all of it while this broker ran.
func OfflineNodes(nodes *fleet.Fleet, after time.Duration) Check {
	return Check{Type: protocol.NodeOffline, After: after, Find: func(yield yield) {
		for _, node := range nodes.Nodes() {
			if node.Refusal() != nil || node.Link.Status().Online || !node.HasLinked() {
				continue
			}
			if !yield(node.ID, func() event.Event {
				return aboutNode(node, fmt.Sprintf("The node %q is offline.", node.Record().Name))
			}) {
				return
			}
		}
	}}
}

// FailingServers finds the servers that fail, and do so still or again after a while.
func FailingServers(nodes *fleet.Fleet, after time.Duration) Check {
	return Check{Type: protocol.ServerFailing, After: after, Forget: settled, Find: func(yield yield) {
		for _, node := range nodes.Nodes() {
			for _, server := range node.Offer().Servers {
				if !server.Failing() {
					continue
				}
				// Its error stays out, since a server's output can hold anything.
				describe := func() event.Event {
					e := aboutNode(node,
						fmt.Sprintf("The server %q on %q is failing.", server.Name, node.Record().Name))
					e.Details["server"] = server.Name
					return e
				}
				if !node.Link.Status().Online {
					describe = nil
				}
				if !yield(node.ID+"/"+server.Name, describe) {
					return
				}
			}
		}
	}}
}

// ChangedTools finds the changes that have not been accepted. The same change on many nodes of one space is one.
func ChangedTools(nodes *fleet.Fleet) Check {
	var changes []fleet.ToolChange
	var revision uint64
	return Check{Type: protocol.ToolChanged, Forget: settled, Find: func(yield yield) {
		if current := nodes.Revision(); current != revision {
			changes, revision = nil, current
			bySpace := map[string][]*fleet.Node{}
			for _, node := range nodes.Nodes() {
				space := node.Record().Space()
				bySpace[space] = append(bySpace[space], node)
			}
			for _, space := range slices.Sorted(maps.Keys(bySpace)) {
				changes = append(changes, fleet.ToolChangesOn(bySpace[space])...)
			}
		}
		for _, change := range changes {
			key := change.Nodes[0].Record().Space() + change.ID
			if !yield(key, func() event.Event { return describeChange(change) }) {
				return
			}
		}
	}}
}

func describeChange(change fleet.ToolChange) event.Event {
	where := strconv.Quote(change.Nodes[0].Record().Name)
	if len(change.Nodes) > 1 {
		where = fmt.Sprintf("%d nodes", len(change.Nodes))
	}
	e := aboutNode(change.Nodes[0], fmt.Sprintf("The tool %q has changed on %s.", change.Name, where))
	if change.Withheld {
		e.Text += " It is withheld until you accept the change."
	}
	e.Path = "/console/tool-changes"
	e.Details["tool"], e.Details["server"], e.Details["change_id"] = change.Name, change.Server, change.ID
	return e
}

// ExpiringCertificate finds a certificate of which the doctor would warn.
func ExpiringCertificate(current func() (*x509.Certificate, diag.CertificateSource)) Check {
	return Check{Type: protocol.CertificateExpiring, Forget: settled, Repeat: daily, Find: func(yield yield) {
		leaf, _ := current()
		if leaf == nil || !diag.EndsSoon(leaf) {
			return
		}
		end := leaf.NotAfter.UTC().Format(time.RFC3339)
		yield(end, func() event.Event {
			text := "The broker's certificate has expired."
			if left := time.Until(leaf.NotAfter); left > 0 {
				text = fmt.Sprintf("The broker's certificate expires in %s.", diag.Span(left))
			}
			return event.Event{Text: text, Path: "/console", Details: map[string]string{"expires_at": end}}
		})
	}}
}

// LowDisk finds a disk of which the doctor would warn. It is news again when the broker begins to refuse new data.
// In a cluster, broker is the peer URL of the one whose disk it is.
func LowDisk(broker string, measure func() (badger.Space, error)) Check {
	return Check{Type: protocol.DiskLow, Forget: time.Hour, Repeat: daily, Find: func(yield yield) {
		space, err := measure()
		if err != nil || space.Free >= space.Threshold+doctor.DiskMargin {
			return
		}
		level, format := "low", "The broker's disk has only %s free."
		if space.Free < space.Threshold {
			level, format = "full", "The broker's disk has only %s free, so new data is refused."
			if !yield("low"+broker, nil) {
				return
			}
		}
		yield(level+broker, func() event.Event {
			free := humanize.IBytes(uint64(space.Free))
			e := event.Event{
				Text: fmt.Sprintf(format, free), Path: "/console",
				Details: map[string]string{"level": level, "free_bytes": strconv.FormatInt(space.Free, 10)},
			}
			if broker != "" { // its data is in the database, so it refuses none
				e.Text = fmt.Sprintf("The disk of the broker at %s has only %s free.", broker, free)
				e.Details["broker"] = broker
			}
			return e
		})
	}}
}
