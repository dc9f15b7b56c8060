//go:build linux

package chaos

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/scripts/internal/client"
)

// report also fails a run that has tested too little to mean anything.
func (s *soak) report() error {
	l, f := s.ledger, &s.faults
	fmt.Fprintf(s.out,
		"\nThe broker was killed %d times and stopped %d times, plugins were killed %d times, and %d TCP and %d "+
			"QUIC connections were cut.\n",
		f.kills, f.stops, f.pluginKills, f.tcpCuts, f.quicCuts)
	if min(f.kills, f.stops, f.pluginKills, f.tcpCuts, f.quicCuts) == 0 {
		l.addFinding("a kind of fault never happened", "run for longer")
	}
	fmt.Fprint(s.out, "\n| Requests | Succeeded | Failed |\n|---|--:|---|\n")
	for _, k := range []kind{libraryCall, serverCall, pluginCall, recallWrite, download} {
		var failures []string
		for _, code := range slices.Sorted(maps.Keys(l.outcomes[k])) {
			if code != client.OK {
				failures = append(failures, fmt.Sprintf("%d %s", l.outcomes[k][code], code))
			}
		}
		fmt.Fprintf(s.out, "| %s | %d | %s |\n", k, l.outcomes[k][client.OK], strings.Join(failures, ", "))
		if l.outcomes[k][client.OK] == 0 {
			l.addFinding("a kind of request never succeeded", "%s", k)
		}
	}
	fmt.Fprint(s.out,
		"\n| Quiet samples | Resident, MiB | Live heap, MiB | Goroutines | File handles |\n|---|---|---|---|---|\n")
	for _, one := range s.series {
		fmt.Fprintf(s.out, "| %s | %s | %s | %s | %s |\n", one.name, one.text(resident), one.text(liveHeap),
			one.text(goroutines), one.text(handles))
		one.checkFlat(l)
	}
	for _, what := range slices.Sorted(maps.Keys(l.findings)) {
		fmt.Fprintf(s.out, "\nFAILED, %d times: %s\n  %s\n", l.findings[what].count, what,
			strings.Join(l.findings[what].examples, "\n  "))
	}
	if len(l.findings) > 0 {
		return fmt.Errorf("failed, with seed %d", s.Seed)
	}
	fmt.Fprintln(s.out, "\nPassed.")
	return nil
}
