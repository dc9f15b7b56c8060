package operations

import (
	"regexp"
	"strconv"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// Every command and each bundled plugin's process pays for all that the packages set up.
func TestPackagesPrepareLittleBeforeMain(t *testing.T) {
	t.Parallel()
	const mostBytes = 100 << 10
	trace := testbed.NewMachine(t).Sh("GODEBUG=inittrace=1 nexusd --version 2>&1")
	ours := regexp.MustCompile(`(?m)^init github.com/nexusd/nexusd/(\S+) .* (\d+) bytes`).
		FindAllStringSubmatch(trace, -1)
	check.Equal(t, "the trace names our packages", len(ours) > 10, true)
	for _, line := range ours {
		if bytes := must.Get(strconv.Atoi(line[2])); bytes > mostBytes {
			t.Errorf("%s allocates %d bytes before main; use lazyregexp or sync.OnceValue", line[1], bytes)
		}
	}
}
