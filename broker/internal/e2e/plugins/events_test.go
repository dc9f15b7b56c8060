package plugins

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/fixture"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

var (
	publisher = fixture.Options{Name: "alpha", Version: "2", Publishes: []string{"done", "other"}}
	listener  = fixture.Options{Name: "beta", Hears: []string{"alpha.*", "disk.low"}}
)

func (c contract) beta(what string, args ...string) string {
	return c.call("beta_do", must.Encode(fixture.Request{Do: what, Args: args}))
}

// awaitHeard returns all that beta has heard, once that includes text.
func (c contract) awaitHeard(text string) (heard string) {
	c.t.Helper()
	check.Eventually(c.t, "the event "+text, func() bool {
		heard = c.beta("get", "heard")
		return strings.Contains(heard, text)
	})
	return heard
}

func TestContractEvents(t *testing.T) {
	onBothHosts(t, func(t *testing.T, c contract) {
		narrow := listener
		narrow.Hears = []string{"alpha.done", "disk.low"}
		c.gives(c.TryInstall(publisher)+c.TryInstall(narrow), "")
		c.gives(c.beta("event types"), "[{disk.low The broker's disk is nearly full.} {alpha.done It is done.}]")
		c.gives(c.do("event types"), "[]")

		c.gives(c.beta("subscribe", "alpha.*"), "subscribed") // which cannot widen what it has declared
		c.gives(c.do("publish", "other", "undeclared"), "published")
		// Events keep their order only within one broker.
		beforeTheNextBroker := func(text string) {
			if testbed.Balanced() {
				c.awaitHeard(text)
			}
		}
		c.gives(c.do("publish", "done", "fail once"), "published")
		beforeTheNextBroker("fail once")
		c.gives(c.as(reader).do("publish", "done", "a\r\n\x1b\u202eb", "/alpha?x=1", "key", "c\nd"), "published")
		beforeTheNextBroker("/alpha?x=1")
		c.gives(c.do("publish", "done", strings.Repeat("é", 501)), "published")
		c.gives(c.awaitHeard("é"), "alpha.done|alpha|fail once||map[]|plugin\n"+
			"alpha.done|alpha|a    b|/alpha?x=1|map[key:c d]|plugin\n"+
			"alpha.done|alpha|"+strings.Repeat("é", 500)+"||map[]|plugin\n")
		ids := strings.Fields(c.beta("get", "ids"))
		check.Equal(t, "only a retry repeats an id", len(ids) == 4 && ids[0] == ids[1] && ids[1] != ids[2], true)
	})
}

func TestContractSubscriptions(t *testing.T) {
	onBothHosts(t, func(t *testing.T, c contract) {
		c.gives(c.TryInstall(publisher)+c.TryInstall(listener), "")
		c.gives(c.as(regular).beta("subscribe"), "FORBIDDEN:")
		c.gives(c.beta("subscribe", "["), "INVALID_ARGUMENT:")
		c.gives(c.beta("subscribe", "*.other"), "subscribed")
		c.gives(c.do("publish", "done", "unwanted")+c.do("publish", "other", "wanted"), "publishedpublished")
		check.Lacks(t, c.awaitHeard("|wanted"), "unwanted")

		next := listener
		next.Version = "2"
		c.gives(c.TryInstall(next), "")
		c.gives(c.do("publish", "done", "for the next process"), "published")
		c.awaitHeard("for the next process")
	})
}

func TestContractNoEventIsForged(t *testing.T) {
	onBothHosts(t, func(t *testing.T, c contract) {
		c.gives(c.TryInstall(publisher), "")
		for _, name := range []string{"node.offline", "beta.done", "alpha.done", "undeclared", ""} {
			c.gives(c.do("publish", name, "text"), "FORBIDDEN:")
		}
		for _, path := range []string{"//example.test", "@example.test", ".example.test", `/\example.test`, "/a b"} {
			c.gives(c.do("publish", "done", "text", path), "INVALID_ARGUMENT:")
		}
		c.gives(c.do("publish", "done", " "), "INVALID_ARGUMENT:")
		c.gives(c.do("publish", "done", "text", "", "Not a name", "x"), "INVALID_ARGUMENT:")
		for cause, opts := range map[string]fixture.Options{
			"are the broker's": {Name: "node", Publishes: []string{"offline"}},
			"a small letter":   {Name: "gamma", Publishes: []string{"node.offline"}},
			"not a type":       {Name: "gamma", Hears: []string{"["}},
		} {
			check.Contains(t, c.TryInstall(opts), "INVALID_ARGUMENT", cause)
		}
	})
}

func TestEventsWaitForAPluginThatIsDownAcrossARestart(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	c := contract{pluginHost: &brokerHost{Broker: b}, t: t}
	broken := filepath.Join(t.TempDir(), "broken")
	b.Install(publisher)
	c.gives(b.TryInstallProgram(testbed.FixtureScript(listener, fmt.Sprintf("test -e %q && exit 1", broken))), "")

	b.Manage(http.MethodPost, "/v1/plugins/beta/disable", nil, nil)
	c.gives(c.do("publish", "done", "while disabled"), "published")
	b.Manage(http.MethodPost, "/v1/plugins/beta/enable", nil, nil)

	must.Do(os.WriteFile(broken, nil, 0o600))
	must.Do(syscall.Kill(b.Plugin("beta").PID, syscall.SIGKILL))
	check.Eventually(t, "the plugin's end", func() bool { return b.Plugin("beta").Restarts > 0 })
	c.gives(c.do("publish", "done", "first")+c.do("publish", "done", "second"), "publishedpublished")
	b.Restart()
	c.gives(c.do("publish", "done", "third"), "published")
	must.Do(os.Remove(broken))
	c.gives(c.awaitHeard("third"), "alpha.done|alpha|first||map[]|plugin\nalpha.done|alpha|second||map[]|plugin\n"+
		"alpha.done|alpha|third||map[]|plugin\n")
}

func TestAChangedToolIsOneEventAndABlipIsNone(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, func(c *broker.Config) { c.Timing.Grace = time.Hour })
	c := contract{pluginHost: &brokerHost{Broker: b}, t: t}
	b.Install(fixture.Options{Name: "beta", Hears: []string{"node.offline", "tool.changed"}})
	node := b.NewNode("n",
		testbed.WithTools(mock.Renamed(mock.Echo, "one", false), mock.Renamed(mock.Echo, "two", false)))
	node.Restart(testbed.WithTools(mock.Renamed(mock.Echo, "one", true), mock.Renamed(mock.Echo, "two", false)))
	c.awaitHeard(`tool.changed||The tool "one" has changed on "n".|/console/tool-changes|`)
	b.Restart()
	node.Restart(testbed.WithTools(mock.Renamed(mock.Echo, "one", true), mock.Renamed(mock.Echo, "two", true)))
	heard := c.awaitHeard(`"two"`)
	check.Lacks(t, heard, "node.offline")
	check.Equal(t, "events, of which the restart may repeat a delivery",
		len(slices.Compact(strings.Fields(c.beta("get", "ids")))), 2)
}
