package storage

import (
	"os"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
)

// The script runs on a /var/lib of its own. Only real root has a second user to give the folder to.
func TestRootBacksUpAndRestoresAStoppedService(t *testing.T) {
	t.Parallel()
	m := testbed.NewMachine(t)
	namespaces := "--mount"
	user := "65534"
	if os.Geteuid() != 0 {
		namespaces = "--mount --user --map-root-user"
		user = "0"
	}
	m.WriteFile("script", `set -eu
mount -t tmpfs -o mode=755 tmpfs /var/lib
unset NEXUS_DATA_DIR
umask 077
empty() { rm -rf /var/lib/nexusd; install -d -m 700 -o "$1" -g "$1" /var/lib/nexusd; }
strangers() { find /var/lib/nexusd ! -user "$1" -printf 'stranger: %p\n'; }
echo 'a long passphrase' > secret
empty "$1"
nexusd backup none --passphrase-file secret 2>&1 || test ! -e none
nexusd admin init ada --password-stdin < secret
nexusd backup saved --passphrase-file secret
strangers "$1"
nexusd restore saved --passphrase-file secret 2>&1 || true
mv /var/lib/nexusd/sealing.key key
empty "$1"
nexusd restore saved --passphrase-file secret
strangers "$1"
cmp key /var/lib/nexusd/sealing.key
`)
	output := m.Sh("unshare " + namespaces + " sh script " + user)
	for _, want := range []string{
		"no backup was made: no broker has used /var/lib/nexusd", "Backed up", "sudo systemctl stop nexusd",
		"into /var/lib/nexusd",
	} {
		if !strings.Contains(output, want) {
			t.Errorf("%q is missing from:\n%s", want, output)
		}
	}
	if strings.Contains(output, "stranger:") {
		t.Errorf("the service could not open these:\n%s", output)
	}
}
