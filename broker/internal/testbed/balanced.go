package testbed

import (
	"bytes"
	"cmp"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/platform/keyring"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/postgres"
	"github.com/nexusd/nexusd/broker/internal/platform/store/sharedfile"
	"github.com/nexusd/nexusd/broker/internal/platform/store/storetest"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/testservers"
)

const (
	balancedCount = 3
	// balancerSource is where HAProxy connects from. Tests' own clients are not trusted along with it.
	balancerSource = "127.0.0.250"
)

// Balanced reports whether each Broker and Daemon is three brokers behind HAProxy, as scripts/cluster asks. They stop
// and start together, and take turns at management requests and commands.
func Balanced() bool { return os.Getenv(testservers.BalancedVariable) != "" }

// BrokerCount is how many brokers a Broker or a Daemon is, for a test of what each does for itself.
func BrokerCount() int {
	if Balanced() {
		return balancedCount
	}
	return 1
}

// NeedsOneBroker skips a test while brokers are Balanced. It is only for a test of something that a cluster does not
// have, or that a balancer hides. scripts/cluster lists each with its reason.
func NeedsOneBroker(t *testing.T, reason string) {
	t.Helper()
	if Balanced() {
		t.Attr(testservers.OneBrokerAttribute, reason)
		t.Skip("needs one broker: " + reason)
	}
}

var fixedRoutes bool

// FixRoutes has Balanced brokers take all clients at one broker, and all links at another. It is for the TestMain of a
// package that fills what each broker has for itself, such as its memory.
func FixRoutes() { fixedRoutes = true }

// balancer is what three brokers share, and what lasts while they restart.
type balancer struct {
	t       *testing.T
	db      storetest.Database
	members [balancedCount]balancedMember
	turn    atomic.Uint32

	haproxy *testservers.HAProxy
	// udp does for QUIC what HAProxy cannot: it gives each connection to the next broker.
	udp *Relay
	// serving is the settings that those two were started for.
	serving [4]string
}

type balancedMember struct{ dataDir, listen, peerURL string }

var balancers sync.Map // by the data directory of the first member

// newBalancer gives dataDir to the first broker, so that a test finds a socket and the CA there.
func newBalancer(t *testing.T, dataDir string) *balancer {
	t.Attr(testservers.BalancedAttribute, "true")
	l := &balancer{t: t, db: storetest.NewDatabase(t)}
	must.Get(keyring.Load(l.db.KeyFile, true)) // or each broker would make its own
	for i := range l.members {
		l.members[i] = balancedMember{dataDir, fmt.Sprint("127.0.0.1:", FreePort()), newPeerURL()}
		if i > 0 {
			l.members[i].dataDir = filepath.Join(t.TempDir(), "data")
		}
	}
	balancers.Store(dataDir, l)
	t.Cleanup(func() {
		balancers.Delete(dataDir)
		l.close()
	})
	return l
}

func (l *balancer) nextDataDir() string {
	return l.members[l.turn.Add(1)%uint32(len(l.members))].dataDir
}

// each runs start for all members at once, as machines that boot together would.
func (l *balancer) each(start func(i int, m balancedMember)) {
	var starting sync.WaitGroup
	for i, m := range l.members {
		starting.Go(func() { start(i, m) })
	}
	starting.Wait()
}

// serve starts to balance for brokers that run, as a single broker would listen with these settings.
func (l *balancer) serve(network broker.Network) {
	settings := [...]string{network.Listen, network.PublicURL, network.TLSCert, fmt.Sprint(network.SelfSigned)}
	if settings == l.serving {
		return
	}
	l.close()
	l.serving = settings
	// Without checks, a request right after a restart passes, as it would with a single broker.
	options := testservers.HAProxyOptions{
		Address: network.Listen, Settings: []string{"default-server no-check", "source " + balancerSource},
	}
	for _, m := range l.members {
		options.Brokers = append(options.Brokers, m.listen)
	}
	linkTargets := options.Brokers
	if fixedRoutes {
		options.Settings = append(options.Settings,
			"use-server broker1 if { req.hdr(Upgrade) -m found }", "use-server broker0 if TRUE")
		linkTargets = linkTargets[1:2]
	}
	if network.SelfSigned {
		options.PEM = l.certificate(network.PublicURL)
	} else if network.TLSCert != "" {
		options.PEM = slices.Concat(must.Get(os.ReadFile(network.TLSCert)), must.Get(os.ReadFile(network.TLSKey)))
	}
	options.BrokersUseTLS = options.PEM != nil
	l.haproxy = must.Get(testservers.StartHAProxy(options))
	if options.BrokersUseTLS {
		l.udp = newUDPBalancer(network.Listen, linkTargets)
	}
}

func (l *balancer) close() {
	if l.haproxy != nil {
		must.Do(l.haproxy.Close())
	}
	if l.udp != nil {
		l.udp.close()
	}
	l.haproxy, l.udp = nil, nil
}

func (l *balancer) transact(change func(store.Tx) error) {
	s := must.Get(postgres.Open(l.db.URL, l.db.KeyFile))
	defer s.Close()
	must.Do(store.Detached(s)(change))
}

// certificate returns a chain and a key for HAProxy from the cluster's own CA, which nodes pin.
func (l *balancer) certificate(publicURL string) []byte {
	var caPEM, caKey []byte
	l.transact(func(tx store.Tx) (err error) {
		if caPEM, err = sharedfile.Get(tx, "tls/ca.pem"); err == nil {
			caKey, err = sharedfile.Get(tx, "tls/ca.key")
		}
		return err
	})
	names := []string{"localhost"}
	if host := must.Get(url.Parse(publicURL)).Hostname(); host != "" {
		names = append(names, host)
	}
	ca, key := must.Get(tls.X509KeyPair(caPEM, caKey)), must.Get(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	leaf := must.Get(x509.CreateCertificate(rand.Reader, &x509.Certificate{
		NotBefore: ca.Leaf.NotBefore, NotAfter: time.Now().AddDate(0, 3, 0),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
		DNSNames: names, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1), net.IPv6loopback},
	}, ca.Leaf, key.Public(), ca.PrivateKey))
	return slices.Concat(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: leaf}), caPEM,
		pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: must.Get(x509.MarshalPKCS8PrivateKey(key))}))
}

// othersContaining is FilesContaining for the other brokers' folders, and for the records as a broker reads them.
func (l *balancer) othersContaining(text string) (found []string) {
	for _, m := range l.members[1:] {
		found = append(found, FilesContaining(m.dataDir, text)...)
	}
	var records []string
	l.transact(func(tx store.Tx) error {
		records = nil
		return tx.Scan("", "", store.Ascending, func(key string, value []byte) (bool, error) {
			if bytes.Contains(append([]byte(key), value...), []byte(text)) {
				records = append(records, "the record "+key)
			}
			return true, nil
		})
	})
	return append(found, records...)
}

// DirectURL leads past the balancer, to the broker at which FixRoutes has clients enter.
func (b *Broker) DirectURL() string {
	if b.balancer == nil {
		return b.URL
	}
	return strings.Replace(b.URL, b.Config.Listen, b.balancer.members[0].listen, 1)
}

// KeepAuditOrder puts the records so far before any later one. Balanced brokers each write theirs in batches.
func (b *Broker) KeepAuditOrder() {
	if b.balancer != nil {
		b.AuditRecords("limit=1")
	}
}

// AwaitEverywhere is check.Eventually for a change that nobody was told of, which reaches each broker a moment apart.
// holds makes one request.
func (b *Broker) AwaitEverywhere(what string, holds func() bool) {
	b.T.Helper()
	brokers := 1
	if b.balancer != nil {
		brokers = balancedCount
	}
	check.Eventually(b.T, what, func() bool {
		for range brokers {
			if !holds() {
				return false
			}
		}
		return true
	})
}

// startBalanced is Start for three brokers. Config describes the whole, so its Listen is the balancer's.
func (b *Broker) startBalanced() {
	l := b.balancer
	var servers [len(l.members)]*broker.Broker
	var errs [len(l.members)]error
	l.each(func(i int, m balancedMember) {
		c := b.Config
		c.DataDir, c.Listen, c.PublicURL = m.dataDir, m.listen, cmp.Or(c.PublicURL, b.address())
		c.TrustedProxies = append(slices.Clone(c.TrustedProxies), balancerSource)
		c.Cluster = broker.Cluster{DatabaseURL: l.db.URL, SealingKeyFile: l.db.KeyFile, PeerURL: m.peerURL}
		c.Log = c.Log.With().Int("member", i).Logger()
		servers[i], errs[i] = broker.New(c)
	})
	var stops []func()
	const leads = "this broker runs the plugins"
	before := strings.Count(b.Log.String(), leads)
	for i, server := range servers {
		if server == nil {
			continue
		}
		stops = append(stops, RunUntilStopped(b.T, server.Run))
		if i == 0 { // tests look for plugins' files in the first one's data directory
			check.Eventually(b.T, leads, func() bool { return strings.Count(b.Log.String(), leads) > before })
		}
	}
	b.Stop = func() {
		var stopping sync.WaitGroup
		for _, stop := range stops {
			stopping.Go(stop)
		}
		stopping.Wait()
	}
	if err := cmp.Or(errs[:]...); err != nil {
		b.Stop()
		b.T.Fatal(err)
	}
	for range l.members { // a broker answers once the others know that it is ready
		b.Manage("GET", "/v1/nodes", nil, nil)
	}
	l.serve(b.Config.Network)
}

// DatabaseFlags are those that a command needs to open the data while the Daemon is stopped.
func (d *Daemon) DatabaseFlags() string {
	if d.balancer == nil {
		return ""
	}
	return fmt.Sprintf(" --database-url %q --sealing-key-file %q", d.balancer.db.URL, d.balancer.db.KeyFile)
}

// startBalanced is StartBroker for three processes, which Process stands for.
func (d *Daemon) startBalanced() (address string) {
	if d.balancer == nil {
		d.balancer = newBalancer(d.T, d.DataDir)
		d.Address = cmp.Or(d.Address, fmt.Sprint("127.0.0.1:", FreePort()))
	}
	l := d.balancer
	var scripts []string
	for _, m := range l.members {
		scripts = append(scripts, fmt.Sprintf(`nexusd serve --self-signed --drain-delay 0s --trusted-proxies %s `+
			`--public-url "${NEXUS_PUBLIC_URL:-https://%s}" --data-dir %q --listen %s --database-url %q `+
			`--sealing-key-file %q --peer-url %s`,
			balancerSource, d.Address, m.dataDir, m.listen, l.db.URL, l.db.KeyFile, m.peerURL))
	}
	d.Process = d.startTogether(scripts)
	for _, m := range l.members {
		d.Process.Find(d.T, `"listen":"(`+m.listen+`)".*broker is ready`)
		awaitReadiness(d.NewClient(m.listen, ""))
	}
	l.serve(broker.Network{Listen: d.Address, SelfSigned: true})
	return d.Address
}
