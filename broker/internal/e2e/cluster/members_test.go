//go:build cluster

package cluster

import (
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil/promlint"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/service/members"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/diag"
	"github.com/nexusd/nexusd/internal/testservers"
)

// doctorSays returns a line for each finding.
func doctorSays(b *testbed.Broker) (text string) {
	var report diag.Report
	b.Manage(http.MethodPost, "/v1/doctor", api.DoctorRequest{WaitMS: 10_000}, &report)
	for _, f := range report.Findings {
		text += fmt.Sprintln(f.Check, f.Level, f.Summary, f.Fix)
	}
	return text
}

func peerAddress(b *testbed.Broker) string {
	return strings.TrimPrefix(b.Config.Cluster.PeerURL, "https://")
}

func TestEveryMemberShowsAllTheMembers(t *testing.T) {
	t.Parallel()
	brokers := testbed.NewCluster(t, 3)
	for i, at := range []int{1, 2, 2} {
		brokers[at].NewNode(fmt.Sprint("n", i), testbed.WithTools(mock.Echo))
		brokers[at].Call("echo", fmt.Sprintf(`{"node_id":"n%d"}`, i)).Text(t)
	}
	m := testbed.NewMachine(t)
	for asked, b := range brokers {
		all := must.Decode[[]members.Info](m.Sh("nexusd cluster list --json --data-dir " + b.Config.DataDir))
		check.Equal(t, "members", len(all), 3)
		for i, member := range all {
			check.Equal(t, "a member",
				fmt.Sprintln(member.URL, member.State, member.Version, member.Self, member.Answers, *member.Nodes),
				fmt.Sprintln(brokers[i].Config.Cluster.PeerURL, "ready dev", i == asked, true, i))
			check.Equal(t, "its beat is recent", time.Since(member.LastBeat).Abs() < check.Timeout, true)
		}
	}
	check.Contains(t, m.Sh("nexusd cluster list --data-dir "+brokers[1].Config.DataDir+" | tr -s ' '"),
		"\n2 "+brokers[1].Config.Cluster.PeerURL+" ready dev yes (this one) 1 2")

	web := brokers[0].SignInOwner()
	check.Contains(t, web.Get("/console/nodes").Body, `href="/console/brokers"`)
	web.Get("/console/brokers").Contains(t, http.StatusOK, peerAddress(brokers[2]), `"nodes:">2<`, ">Ready<")

	for _, b := range brokers {
		b.AuditRecords("limit=1") // calls are counted when they are written
	}
	scraped := brokers[0].WithToken(testbed.APIToken).Get("/metrics").Body
	for i, b := range brokers {
		label := `{broker="` + peerAddress(b) + `"`
		check.Contains(t, scraped, "nexusd_member_up"+label+"} 1\n", "go_goroutines"+label,
			fmt.Sprint("nexusd_member_links", label, "} ", i, "\n"),
			fmt.Sprint("nexusd_calls_total", label, `,outcome="ok",target="node"} `, i, "\n"))
	}
	check.Contains(t, scraped, `nexusd_nodes{state="online"} 3`)
	check.Equal(t, "Prometheus's own lint", fmt.Sprint(must.Get(promlint.New(strings.NewReader(scraped)).Lint())), "[]")
}

func TestAMemberThatDiffersOrDoesNotAnswerIsNamed(t *testing.T) {
	t.Parallel()
	var network *testbed.Relay
	started := 0
	brokers := testbed.NewCluster(t, 3, func(c *broker.Config) {
		switch started++; started {
		case 2:
			c.Version = "older"
		case 3:
			c.Cluster.PeerListen = strings.TrimPrefix(c.Cluster.PeerURL, "https://")
			network = testbed.NewRelayTo(t, c.Cluster.PeerListen)
			c.Cluster.PeerURL = network.URL
		}
	})
	network.Outage()
	b := brokers[0]
	older := "Broker 2 at " + brokers[1].Config.Cluster.PeerURL
	check.Contains(t, doctorSays(b), "cluster warn "+older+" runs nexusd older, and this one dev.",
		"cluster fail Broker 3 at "+network.URL+" does not answer.")
	var list api.MemberList
	b.Manage(http.MethodGet, "/v1/cluster", nil, &list)
	silent := list.Members[2]
	check.Equal(t, "it only beats", !silent.Answers && silent.Nodes == nil && !silent.LastBeat.IsZero(), true)
	b.SignInOwner().Get("/console/brokers").Contains(t, http.StatusOK, "No answer")
	check.Contains(t, b.WithToken(testbed.APIToken).Get("/metrics").Body,
		`nexusd_member_up{broker="`+peerAddress(brokers[2])+`"} 0`)
}

func TestTheDoctorsProbesPassABalancer(t *testing.T) {
	t.Parallel()
	// In TCP mode each connection shows another broker's certificate.
	for _, mode := range []string{"http", "tcp"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			options := testservers.HAProxyOptions{
				Address: fmt.Sprint("127.0.0.1:", testbed.FreePort()), Settings: []string{"default-server no-check"},
			}
			brokers := testbed.NewCluster(t, 3, func(c *broker.Config) {
				c.PublicURL, c.TrustedProxies = "http://"+options.Address, []string{"127.0.0.1"}
				if mode == "tcp" {
					c.PublicURL, c.TrustedProxies, c.SelfSigned = "https://"+options.Address, nil, true
				}
				options.Brokers = append(options.Brokers, c.Listen)
			})
			options.Settings = append(options.Settings, "mode "+mode)
			balancer := must.Get(testservers.StartHAProxy(options))
			defer balancer.Close()
			b := brokers[1]
			var report diag.Report
			wait := map[string]int64{"http": 10_000, "tcp": 1500}[mode] // no UDP passes
			b.Manage(http.MethodPost, "/v1/doctor", api.DoctorRequest{WaitMS: wait}, &report)
			levels := ""
			for _, f := range report.Findings {
				levels += fmt.Sprintln(f.Check, f.Level, f.Summary)
			}
			check.Contains(t, levels, "public-url ok", "proxy ok", "oauth ok", "websocket ok", "uploads ok",
				"cluster ok All 3 brokers answer", " PostgreSQL ")
			if mode == "http" {
				check.Contains(t, levels, "streams ok")
			}
			for _, backend := range must.Get(balancer.Backends()) {
				check.Equal(t, "each broker got requests", backend.Requests > 0, true)
			}
			b.Do(http.MethodPost, "/mcp/probe/1-RUN_00", "").Contains(t, http.StatusUnauthorized, "not a probe")
		})
	}
}

func TestTheDoctorNamesADatabaseThatIsAway(t *testing.T) {
	t.Parallel()
	var network *testbed.Relay
	b := testbed.NewCluster(t, 1, func(c *broker.Config) {
		database := must.Get(url.Parse(c.Cluster.DatabaseURL))
		network = testbed.NewRelayTo(t, database.Host)
		database.Host = strings.TrimPrefix(network.URL, "https://")
		database.User = url.UserPassword("postgres", "hunter2")
		c.Cluster.DatabaseURL = database.String()
	})[0]
	network.Outage()
	said := doctorSays(b)
	check.Contains(t, said, "database fail The database does not answer", "cluster warn This broker is the only member")
	network.Restore()
	b.Stop()

	m, c := testbed.NewMachine(t, "NEXUS_DATA_DIR="+b.Config.DataDir), b.Config.Cluster
	unaided := m.ShFails("nexusd doctor")
	check.Contains(t, unaided, "Give --database-url")
	check.Lacks(t, unaided, "sealing.key")
	command := fmt.Sprintf("nexusd doctor --database-url %q --sealing-key-file ", c.DatabaseURL)
	check.Contains(t, m.ShFails(command+"lost.key"), "PostgreSQL 1", "does not open without lost.key")
	network.Outage()
	said += m.ShFails(command + c.SealingKeyFile)
	check.Equal(t, "failures of the database", strings.Count(said, "The database does not answer"), 2)
	check.Lacks(t, said, "hunter2", "does not open")
}

func TestANoticeIsShownOnceByWhicheverBrokerServesTheNextPage(t *testing.T) {
	t.Parallel()
	brokers := testbed.NewCluster(t, 2)
	node := "/console/nodes/" + brokers[0].Pair("n", brokers[0].URL).NodeID
	web := brokers[0].SignInOwner()
	for _, first := range brokers {
		web.Submit(node, "do", "unshare").Contains(t, http.StatusSeeOther)
		check.Contains(t, web.Get(first.URL+node).Body, "The node is personal again.")
		for _, b := range brokers {
			check.Lacks(t, web.Get(b.URL+node).Body, "The node is personal again.")
		}
	}
}
