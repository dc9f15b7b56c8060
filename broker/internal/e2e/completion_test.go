package e2e

import (
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker"
)

func TestTheShellCompletesNames(t *testing.T) {
	t.Parallel()
	m := newMachine(t)
	// The last word is cobra's directive: 0 for files, 4 for none, 16 for folders.
	offered := func(line string) string {
		program, words, _ := strings.Cut(line, " ")
		return strings.Join(strings.Fields(m.sh(program+" __complete "+words)), " ")
	}
	equal(t, "with no broker", offered("nexusd node remove ''"), ":4")
	w := newWorld(t, func(c *broker.Config) { c.DataDir = m.dataDir })
	w.newNode("laptop", serving(echo))
	odd := w.pair("my $HOME", w.url)
	w.mustInstall(alpha)
	for line, want := range map[string]string{
		"nexusd node remove ''": "laptop " + odd.NodeID + " :4", "nexusd node rename laptop ''": ":4",
		"nexusd node tag --data-dir elsewhere l": ":4",
		"nexusd token revoke e":                  "everything :4", "nexusd token create t --node l": "laptop :4",
		"nexusd plugin config ''": "alpha :4",
		"nexusd call ec":          "echo :4", "nexusd mcp env list laptop ''": "agentlink :4",
		"nexusd plugin install ''": ":0", "nexusd recall import ''": ":16",
		"agentlink run --transport q": "quic :4", "agentlink run --share ''": ":16",
		"agentlink status --state-dir ''": ":16", "agentlink run -- cat ''": ":0",
	} {
		equal(t, line, offered(line), want)
	}
	for _, program := range []string{"nexusd", "agentlink"} {
		contains(t, m.sh("env -i "+binDir+"/"+program+" completion bash"), "__start_"+program)
		contains(t, m.sh(program+" --version"), program+" version ")
	}
}
