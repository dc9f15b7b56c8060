package broker

import (
	"errors"
	"fmt"
	"time"

	"github.com/rs/zerolog"
	"go.opentelemetry.io/otel/trace"

	"github.com/nexusd/nexusd/broker/internal/core/sso"
	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/broker/internal/routing/transfer"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/broker/internal/transport/edge"
	"github.com/nexusd/nexusd/broker/internal/transport/oauth"
	"github.com/nexusd/nexusd/internal/diag"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	year        = 365 * 24 * time.Hour
	maxAuditAge = 100 * year
)

// Network says how the broker is reached: its listeners, TLS and proxies.
type Network = edge.Config

// Bundled is a plugin that needs no installing.
type Bundled = pluginhost.Bundled

// ClientDocuments says how the metadata documents of OAuth clients are obtained.
type ClientDocuments = oauth.Documents

// OIDC names the provider for single sign-on, and the groups that give roles.
type OIDC = sso.Config

// SetUpLink opens the page on which the owner chooses a password.
type SetUpLink = user.Link

// Config holds a broker's settings. Start from DefaultConfig.
type Config struct {
	DataDir string
	Network
	Cluster Cluster
	// AuthToken opens the management API to the network. Empty means closed.
	AuthToken string
	// ShowSetUpLink gets a new link at each start, until the broker has its owner. The link is a credential, so it is
	// not logged.
	ShowSetUpLink   func(SetUpLink)
	ClientDocuments ClientDocuments
	OIDC            OIDC
	// ReservedCommands are the commands of the program itself, which no plugin may have.
	ReservedCommands []string
	// Bundled are the plugins that come with the program.
	Bundled []Bundled
	// HoldChangedTools withholds a tool whose definition has changed, until the owner accepts it.
	HoldChangedTools bool

	Limits  Limits
	Timing  Timing
	Version string
	// PasswordKiB is the memory that a new password's hash takes. It defaults to 64 MiB, and only tests lower it.
	PasswordKiB uint32
	// Resolver is the doctor's. It defaults to the system's.
	Resolver diag.Resolver
	// Traces gets the spans of calls. It defaults to none.
	Traces trace.TracerProvider
	// Log defaults to none.
	Log zerolog.Logger
}

// Cluster makes a broker one of several. Without a DatabaseURL, the broker keeps its data in its data directory.
type Cluster struct {
	DatabaseURL string
	// PeerURL is where the other brokers reach this one, and PeerListen the address behind it.
	PeerURL, PeerListen string
	SealingKeyFile      string
	// MaxLag is how long the broker serves calls without the database. It defaults to 30 s.
	MaxLag time.Duration
}

func (c Cluster) check() error {
	switch {
	case c == Cluster{}:
		return nil
	case c.DatabaseURL == "":
		return errors.New("--peer-url, --peer-listen and --sealing-key-file need --database-url")
	case c.PeerURL == "":
		return errors.New("--database-url needs --peer-url, at which other brokers reach this one, " +
			"such as https://10.0.0.5:7443")
	}
	return c.checkDatabase()
}

// checkDatabase is the check for a command that uses the database, but does not join the cluster.
func (c Cluster) checkDatabase() error {
	switch {
	case c.DatabaseURL == "" && c.SealingKeyFile != "":
		return errors.New("--sealing-key-file needs --database-url")
	case c.DatabaseURL != "" && c.SealingKeyFile == "":
		return errors.New("--database-url needs --sealing-key-file, with the same key for every broker")
	}
	return nil
}

// Limits bound single requests and the broker's memory and disk.
type Limits struct {
	// Memory is what the broker and its plugins may use. Large messages get shares of it.
	Memory        int64
	RequestBytes  int64
	ResultBytes   int64
	JSONDepth     int
	NodeTools     int
	ListedTools   int
	NodeCalls     int
	NodeDownloads int
	// DownloadBuffer is the memory that all downloads share.
	DownloadBuffer int64
	AuditBytes     int64
	// PluginBytes is each plugin's storage quota.
	PluginBytes int64
}

// The sizes of the pools are what one credential may use; all credentials together may use twice that.
// A request is in memory three times while its call runs, and a result once, or twice for a moment.
func (l Limits) requestPool() int64 { return l.Memory / 32 }
func (l Limits) resultPool() int64  { return l.Memory / 8 }

// openRequests allows for what a small request costs, with its connection and its answer.
func (l Limits) openRequests() int64 { return max(l.Memory/(128<<10), 4096) }

// keptByJobs is what one credential's jobs may take, on disk or in memory. It always holds at least one fleet call, or
// one result of the largest size.
func (l Limits) keptByJobs() int64 {
	const rows = 8 << 20
	return max(min(8*l.ResultBytes, l.Memory/16), max(l.RequestBytes+l.ResultBytes/4, l.ResultBytes)+rows)
}

// HeapLimit is where the garbage collector should keep the broker. The rest is for its plugins and its program.
func (l Limits) HeapLimit() int64 { return l.Memory / 16 * 9 }

// Timing holds the broker's periods. Nodes learn those of the link from it.
type Timing struct {
	wire.Timing
	// ReconnectWait is how long a new call waits for a node that is reconnecting.
	ReconnectWait time.Duration
	// KeepAlive is the time between keep-alive messages on a long call's response.
	KeepAlive time.Duration
	// RecordAfter is how long a call runs before it is recorded, so that it outlives the broker.
	RecordAfter  time.Duration
	PairingTTL   time.Duration
	SetUpLinkTTL time.Duration
	// AccessTokenTTL is the life of an OAuth access token, and RefreshGrace that of a refresh token that has been
	// replaced.
	AccessTokenTTL, RefreshGrace time.Duration
	// Approval is how long a call waits for the owner.
	Approval time.Duration
	// RequestState is the life of the state that a client gets with a question.
	RequestState time.Duration
	// DrainDelay is how long a stopping broker of a cluster still takes requests, so that its balancer can notice.
	DrainDelay time.Duration
	// Drain is how long running requests may delay a stop.
	Drain    time.Duration
	AuditAge time.Duration
	// PluginTimeout is how long a plugin may take to start or to answer a health check.
	PluginTimeout time.Duration
	// PeerSilence is how long a broker may be silent before the others go on without it.
	PeerSilence time.Duration
	// PageTimeout is how long a page of the console waits to read from a node or a plugin.
	PageTimeout time.Duration
}

// retry is how long a client should wait before it resumes a call's stream. The official TypeScript client tries twice,
// so by default its tries span a restart of 15 seconds.
func (t Timing) retry() time.Duration { return max(t.KeepAlive/2, time.Millisecond) }

// offlineAfter is when an absent node is no longer a blip: calls have stopped waiting for it.
func (t Timing) offlineAfter() time.Duration { return max(t.Grace, t.ReconnectWait) }

func (t Timing) monitorInterval() time.Duration { return min(t.Heartbeat, time.Second) }

// DefaultConfig lacks only a DataDir.
func DefaultConfig() Config {
	return Config{
		Version: "dev",
		OIDC:    sso.DefaultConfig(),
		Limits: Limits{
			Memory: memory.Available(), RequestBytes: 16 << 20, ResultBytes: 32 << 20, JSONDepth: 256,
			NodeTools: 2_000, ListedTools: 100, NodeCalls: 256, NodeDownloads: 16,
			DownloadBuffer: 64 << 20, AuditBytes: 256 << 20, PluginBytes: 1 << 30,
		},
		Timing: Timing{
			Timing: wire.DefaultTiming(), ReconnectWait: 10 * time.Second, KeepAlive: 15 * time.Second,
			PairingTTL: 10 * time.Minute, Drain: 20 * time.Second, AuditAge: 90 * 24 * time.Hour,
			PluginTimeout: 10 * time.Second, RequestState: wire.QuestionTimeout, PageTimeout: 8 * time.Second,
			SetUpLinkTTL: time.Hour, AccessTokenTTL: time.Hour, RefreshGrace: 2 * time.Hour,
			Approval: 5 * time.Minute, RecordAfter: 3 * time.Second, PeerSilence: 10 * time.Second,
			DrainDelay: 5 * time.Second,
		},
	}
}

func (c Config) check() error {
	if c.DataDir == "" {
		return errors.New("a data directory is needed")
	}
	l := c.Limits
	t := c.Timing
	return errors.Join(
		c.Check(),
		c.OIDC.Check(),
		c.Cluster.check(),
		between("--memory", l.Memory, 1<<20, 1<<50),
		between("--max-request-size", l.RequestBytes, 1<<10, 1<<30),
		between("--max-result-size", l.ResultBytes, 1<<10, 1<<30),
		between("--max-json-depth", l.JSONDepth, 8, 5_000),
		between("--max-node-tools", l.NodeTools, 1, 100_000),
		between("--max-listed-tools", l.ListedTools, 1, 100_000),
		between("--max-node-calls", l.NodeCalls, 1, wire.MaxCalls*3/4),
		between("--max-node-downloads", l.NodeDownloads, 1, 1_000),
		between("--download-buffer", l.DownloadBuffer, transfer.MinBuffer, 1<<40),
		between("--audit-max-size", l.AuditBytes, 1<<10, 1<<40),
		between("--plugin-quota", l.PluginBytes, 1<<10, 1<<50),
		between("--plugin-timeout", t.PluginTimeout, 10*time.Millisecond, time.Hour),
		between("--audit-max-age", t.AuditAge, time.Second, maxAuditAge),
		between("--pairing-ttl", t.PairingTTL, time.Millisecond, year),
		between("--setup-link-ttl", t.SetUpLinkTTL, time.Millisecond, year),
		between("--oauth-token-ttl", t.AccessTokenTTL, time.Second, 30*24*time.Hour),
		between("--oauth-refresh-grace", t.RefreshGrace, 0, 24*time.Hour),
		between("--approval-timeout", t.Approval, time.Millisecond, 24*time.Hour),
		between("--request-state-ttl", t.RequestState, time.Millisecond, 24*time.Hour),
		between("--link-heartbeat", t.Heartbeat, time.Millisecond, time.Minute),
		between("--link-silence", t.Silence, 2*t.Heartbeat, time.Hour),
		between("--link-grace", t.Grace, 0, 24*time.Hour),
		between("--reconnect-wait", t.ReconnectWait, 0, time.Hour),
		between("--keep-alive", t.KeepAlive, time.Millisecond, time.Hour),
		between("--peer-silence", t.PeerSilence, time.Second, 10*time.Minute),
		between("--drain-delay", t.DrainDelay, 0, time.Hour),
		between("--drain-timeout", t.Drain, 0, time.Hour),
	)
}

func between[T ~int | ~int64](flag string, value, minimum, maximum T) error {
	if value < minimum || value > maximum {
		return fmt.Errorf("%s is %v, but must be from %v to %v", flag, value, minimum, maximum)
	}
	return nil
}

// tracer returns nil for no traces.
func (c Config) tracer() trace.Tracer {
	if c.Traces == nil {
		return nil
	}
	return c.Traces.Tracer("github.com/nexusd/nexusd/broker", trace.WithInstrumentationVersion(c.Version))
}
