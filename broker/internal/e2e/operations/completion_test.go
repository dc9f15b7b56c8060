package operations

import (
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
)

func TestTheShellCompletesNames(t *testing.T) {
	t.Parallel()
	m := testbed.NewMachine(t)
	// The last word is cobra's directive: 0 for files, 4 for none, 16 for folders.
	offered := func(line string) string {
		program, words, _ := strings.Cut(line, " ")
		return strings.Join(strings.Fields(m.Sh(program+" __complete "+words)), " ")
	}
	check.Equal(t, "with no broker", offered("nexusd node remove ''"), ":4")
	b := testbed.NewBroker(t, func(c *broker.Config) { c.DataDir = m.DataDir })
	b.NewNode("laptop", testbed.WithTools(mock.Echo))
	odd := b.Pair("my $HOME", b.URL)
	b.Install(testbed.Alpha)
	for line, want := range map[string]string{
		"nexusd node remove ''": "laptop " + odd.NodeID + " :4", "nexusd node rename laptop ''": ":4",
		"nexusd node tag --data-dir elsewhere l": ":4",
		"nexusd token revoke e":                  "everything :4", "nexusd token create t --node l": "laptop :4",
		"nexusd plugin config ''": "alpha :4",
		"nexusd call ec":          "echo :4", "nexusd mcp env list laptop ''": "agentlink :4",
		"nexusd plugin install ''": ":0", "nexusd recall import ''": ":16",
		"nexusd tool hide ec": "echo :4", "nexusd tool preview e": "everything :4",
		"nexusd token create t --list c": "compact :4",
		"agentlink run --transport q":    "quic :4", "agentlink run --share ''": ":16",
		"agentlink status --state-dir ''": ":16", "agentlink run -- cat ''": ":0",
	} {
		check.Equal(t, line, offered(line), want)
	}
	for _, program := range []string{"nexusd", "agentlink"} {
		check.Contains(t, m.Sh("env -i "+testbed.BinDir+"/"+program+" completion bash"), "__start_"+program)
		check.Contains(t, m.Sh(program+" --version"), program+" version ")
	}
}
