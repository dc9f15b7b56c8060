package cli

import (
	"strconv"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/service/members"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
)

func clusterCommand() *cobra.Command {
	return cliutil.Group("cluster", "See the brokers that share a PostgreSQL database",
		Command("list", "List the brokers, and ask each whether it answers", listMembers, printMembers))
}

func listMembers(c *Context) ([]members.Info, error) {
	list, err := api.ListMembers.Call(c, c.Client)
	return list.Members, err
}

func printMembers(c *Context, all []members.Info) {
	const single = "This broker is in no cluster. It keeps its data in its data directory."
	header := []string{"ID", "PEER URL", "STATE", "VERSION", "ANSWERS", "NODES", "LAST BEAT", "STARTED"}
	PrintList(c, all, single, header, func(m members.Info) []string {
		answers, nodes, beat := "no", "-", "unknown"
		if m.Answers {
			answers, nodes = "yes", strconv.Itoa(*m.Nodes)
		}
		if m.Self {
			answers += " (this one)"
		}
		if !m.LastBeat.IsZero() {
			beat = LocalTime(m.LastBeat)
		}
		return []string{m.ID.String(), m.URL, string(m.State), m.Version, answers, nodes, beat, LocalTime(m.StartedAt)}
	})
}
