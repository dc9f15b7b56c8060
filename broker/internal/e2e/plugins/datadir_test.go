package plugins

import (
	"os"
	"testing"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestAPluginReachesItsStorageWhateverTheDataDirectoryIsCalled(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"a é", "a%41", "a#", "a?", "a|"} {
		dir := must.Get(os.MkdirTemp("/tmp", name)) //nolint:usetesting // it must be short enough for sockets
		t.Cleanup(func() { must.Do(os.RemoveAll(dir)) })
		b := testbed.NewBroker(t, func(c *broker.Config) { c.DataDir = dir })
		b.Install(testbed.Alpha)
		b.CallAlphaAsOwner("apply", "put m/a a")
		check.Equal(t, name, b.CallAlphaAsOwner("scan", "m"), "[m/a=a]")
	}
}
