package doctor

import (
	"cmp"
	"slices"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/internal/diag"
)

// clockOffset is how far a node's clock is ahead of the broker's.
type clockOffset struct {
	node string
	by   time.Duration
}

// lastWrite is the latest time that the log has seen, or zero.
func lastWrite(log *audit.Log) time.Time {
	page, _ := log.Recent(audit.Query{Limit: 1}) // a log that cannot be read tells nothing of the clock
	return time.Unix(0, page.Cursor)
}

// checkClock has no time server to ask. It goes by what was written earlier, and by the nodes' majority.
func checkClock(written time.Time, offsets []clockOffset) (found findings) {
	if ahead := time.Until(written); ahead > diag.ClockTolerance {
		found = append(found, diag.Clock.Warned("Unless the clock was wrong then and is right now, "+diag.SetClock+".",
			"The clock has gone back: the broker has written data that is dated %s from now.", diag.Span(ahead)))
	}
	var ahead, behind []clockOffset
	for _, s := range offsets {
		if s.by > diag.ClockTolerance {
			ahead = append(ahead, s)
		} else if s.by < -diag.ClockTolerance {
			behind = append(behind, s)
		}
	}
	off := slices.Concat(ahead, behind)
	majority := ahead
	if len(behind) > len(ahead) {
		majority = behind
	}
	switch {
	case len(majority) > 1 && 2*len(majority) > len(offsets):
		slices.SortFunc(majority, func(a, b clockOffset) int { return cmp.Compare(a.by, b.by) })
		return append(found, diag.Clock.Failed("On the broker's machine, "+diag.SetClock+".",
			"The broker's clock is about %s those of %d of %d nodes. Second factors and all that expires depend on it.",
			diag.Offset(-majority[len(majority)/2].by), len(majority), len(offsets)))
	case len(off) > 0:
		var group nodeGroup
		for _, s := range off {
			group.add(s.node, "its clock is "+diag.Offset(s.by)+" the broker's")
		}
		return append(found, group.warning(diag.Clock, "On the machine whose clock is wrong, "+diag.SetClock+".",
			"With another time than the broker"))
	case len(found) > 0:
		return found
	case len(offsets) == 0:
		return findings{
			diag.Clock.Passed("The clock has not gone back. No agentlink node is there to compare it with."),
		}
	}
	return findings{diag.Clock.Passed("The clock agrees with that of %s.", countNodes(len(offsets)))}
}
