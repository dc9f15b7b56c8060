package cli

import (
	"errors"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/platform/tracing"
	"github.com/nexusd/nexusd/broker/internal/transport/edge"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/gctune"
	"github.com/nexusd/nexusd/internal/sysdir"
)

// A shorter API token could be guessed.
const minAuthToken = 20

const rejoinPause = time.Second

func (p Program) serveCommand() *cobra.Command {
	config := broker.DefaultConfig()
	cmd := Action("serve", "Run the broker", func(c *Context) (err error) {
		config.DataDir = c.Client.DataDir
		if err := sysdir.Of("nexusd").CheckUser(config.DataDir, "--data-dir"); err != nil {
			return err
		}
		if config.Log, err = cliutil.Logger(c.Cmd); err != nil {
			return err
		}
		if config.AuthToken != "" && len(config.AuthToken) < minAuthToken {
			config.Log.Warn().Msg("NEXUS_AUTH_TOKEN is short enough to guess; make one with: openssl rand -hex 24")
		}
		config.ShowSetUpLink = announceSetUpLink
		var stopTraces func()
		config.Traces, stopTraces = tracing.Start(p.Version, config.Log)
		defer stopTraces()
		gctune.LimitHeap(config.Limits.HeapLimit())
		defer gctune.Start(48 << 20)()
		return p.serve(c, config)
	})
	cmd.Example = `  nexusd serve --domain nexus.example.com
  nexusd serve --self-signed --listen :8443 --public-url https://nas.example.net:8443
  nexusd serve --public-url https://nexus.example.com --trusted-proxies 127.0.0.1`
	cmd.Flags().SortFlags = false
	networkFlags(cmd.Flags(), &config.Network)
	cmd.Flags().StringVar(&config.AuthToken, "auth-token", "",
		"`token` that opens /v1 to the network; give it as NEXUS_AUTH_TOKEN, which ps does not show")
	cmd.Flags().BoolVar(&config.ClientDocuments.NoFetch, "oauth-no-client-documents", false,
		"fetch no OAuth client's metadata document, so that clients register instead")
	cmd.Flags().StringArrayVar(&config.ClientDocuments.Pinned, "oauth-client-document", nil,
		"`file` that stands in for a client's metadata document (repeatable)")
	cmd.Flags().BoolVar(&config.HoldChangedTools, "hold-changed-tools", false,
		`withhold a tool whose definition has changed, until "nexusd tool accept"`)
	cliutil.AddLogFlag(cmd, "info")
	oidcFlags(cmd.Flags(), &config.OIDC)
	clusterFlags(cmd.Flags(), &config.Cluster)
	limitFlags(cmd.Flags(), &config.Limits)
	timingFlags(cmd.Flags(), &config.Timing)
	return cmd
}

// serve runs a broker, and a new one whenever its cluster has gone on without it.
func (p Program) serve(c *Context, config broker.Config) error {
	for again := false; ; again = true {
		b, err := p.newBroker(c.Cmd.Root(), config)
		if err == nil {
			err = b.Run(c.Context)
		}
		// At the first start, a database that is out of reach more likely has a wrong address.
		if !errors.Is(err, broker.ErrRemoved) && (!again || !broker.IsPassing(err)) {
			return err
		}
		pause := time.Duration(0)
		if b == nil {
			pause = rejoinPause
		}
		if c.Err() == nil {
			config.Log.Warn().Err(err).Msg("joining the cluster again")
		}
		if clock.Sleep(c, pause); c.Err() != nil {
			return nil
		}
	}
}

func networkFlags(flags *pflag.FlagSet, n *broker.Network) {
	flags.StringVar(&n.Listen, "listen", "",
		"`address` to listen on (default "+edge.DefaultListen+", or :443 with --domain)")
	flags.StringVar(&n.PublicURL, "public-url", "",
		"`URL` by which clients and nodes reach the broker (default: from --domain or --listen)")
	flags.StringSliceVar(&n.TrustedProxies, "trusted-proxies", nil,
		"`addresses` and networks whose forwarded headers count")
	flags.StringSliceVar(&n.AllowedOrigins, "allowed-origin", nil,
		"`origin` whose pages may call MCP endpoints and use the links of files (repeatable)")
	flags.StringVar(&n.Domain, "domain", "", "get and renew a certificate for this `name`, accepting the CA's terms")
	flags.StringVar(&n.ACMEEmail, "acme-email", "", "contact `address` for the CA")
	flags.StringVar(&n.ACMECA, "acme-ca", "", "the CA's ACME directory `URL` (default: Let's Encrypt)")
	flags.StringVar(&n.ACMECARoot, "acme-ca-root", "", "PEM `file` with the root of a private CA's HTTPS")
	flags.StringVar(&n.HTTPListen, "http-listen", "",
		"`address` for challenges and redirects with --domain (default :80)")
	flags.StringVar(&n.TLSCert, "tls-cert", "", "certificate `file`, read again when it changes")
	flags.StringVar(&n.TLSKey, "tls-key", "", "the certificate's key `file`")
	flags.BoolVar(&n.SelfSigned, "self-signed", false,
		"serve HTTPS with the broker's own CA, tls/ca.pem in the data directory")
}

func oidcFlags(flags *pflag.FlagSet, o *broker.OIDC) {
	flags.StringVar(&o.Issuer, "oidc-issuer", "", "`URL` of the OpenID Connect provider for single sign-on")
	flags.StringVar(&o.ClientID, "oidc-client-id", "", "the broker's client `id` at the provider")
	flags.StringVar(&o.ClientSecret, "oidc-client-secret", "",
		"that client's `secret`; give it as NEXUS_OIDC_CLIENT_SECRET, which ps does not show")
	flags.StringSliceVar(&o.AdminGroups, "oidc-admin-groups", nil, "`groups` whose people sign in as admins")
	flags.StringSliceVar(&o.MemberGroups, "oidc-member-groups", nil, "`groups` whose people sign in as members")
	flags.StringSliceVar(&o.AuditorGroups, "oidc-auditor-groups", nil, "`groups` whose people sign in as auditors")
	flags.StringVar(&o.GroupsClaim, "oidc-groups-claim", o.GroupsClaim,
		"`claim` that holds the groups, or a path such as realm_access.roles")
	flags.StringSliceVar(&o.Scopes, "oidc-scopes", nil,
		"`scopes` to ask for besides openid (default: profile, email, groups and offline_access, if on offer)")
	flags.StringVar(&o.Prompt, "oidc-prompt", "",
		"`prompt` to send: select_account, login, or consent, which some providers need to give a refresh token")
	flags.Var((*duration)(&o.MaxAge), "oidc-max-age",
		"how long a user keeps their access after the provider last confirmed them")
}

func clusterFlags(flags *pflag.FlagSet, c *broker.Cluster) {
	flags.StringVar(&c.DatabaseURL, "database-url", "",
		"`URL` of the PostgreSQL database that several brokers share; "+
			"give it as NEXUS_DATABASE_URL, which ps does not show")
	flags.StringVar(&c.PeerURL, "peer-url", "", "`URL` at which the other brokers reach this one")
	flags.StringVar(&c.PeerListen, "peer-listen", "", "`address` to listen on for them (default: from --peer-url)")
	flags.StringVar(&c.SealingKeyFile, "sealing-key-file", "", "`file` with the sealing key, the same for every broker")
}

func limitFlags(flags *pflag.FlagSet, l *broker.Limits) {
	flags.Var((*byteSize)(&l.Memory), "memory",
		"what the broker and its plugins may use, if not all that the machine or the cgroup has")
	flags.Var((*byteSize)(&l.RequestBytes), "max-request-size", "largest MCP request")
	flags.Var((*byteSize)(&l.ResultBytes), "max-result-size", "largest tool result")
	flags.IntVar(&l.JSONDepth, "max-json-depth", l.JSONDepth, "deepest JSON nesting")
	flags.IntVar(&l.NodeTools, "max-node-tools", l.NodeTools, "tools of one node")
	flags.IntVar(&l.ListedTools, "max-listed-tools", l.ListedTools, "tools that /mcp lists; fleet_tools finds the rest")
	flags.IntVar(&l.NodeCalls, "max-node-calls", l.NodeCalls, "calls in flight on one node")
	flags.IntVar(&l.NodeDownloads, "max-node-downloads", l.NodeDownloads, "transfers at a time, each way on a node")
	flags.Var((*byteSize)(&l.DownloadBuffer), "download-buffer", "memory that all downloads and uploads share")
	flags.Var((*byteSize)(&l.PluginBytes), "plugin-quota", "storage of each plugin")
	flags.Var((*byteSize)(&l.AuditBytes), "audit-max-size", "size at which the oldest audit records go")
}

func timingFlags(flags *pflag.FlagSet, t *broker.Timing) {
	flags.Var((*duration)(&t.AuditAge), "audit-max-age", "age at which audit records go")
	flags.Var((*duration)(&t.PairingTTL), "pairing-ttl", "life of a pairing code")
	flags.Var((*duration)(&t.SetUpLinkTTL), "setup-link-ttl", "life of a set-up or recovery link")
	flags.Var((*duration)(&t.AccessTokenTTL), "oauth-token-ttl", "life of an OAuth access token")
	flags.Var((*duration)(&t.RefreshGrace), "oauth-refresh-grace", "how long a replaced refresh token still works")
	flags.Var((*duration)(&t.Approval), "approval-timeout", "how long a call waits for approval")
	flags.Var((*duration)(&t.RequestState), "request-state-ttl",
		"life of the state that a client gets with a server's question")
	flags.Var((*duration)(&t.Heartbeat), "link-heartbeat", "time between pings on a link")
	flags.Var((*duration)(&t.Silence), "link-silence", "silence after which a link is given up")
	flags.Var((*duration)(&t.Grace), "link-grace", "how long calls and transfers outlive a lost link")
	flags.Var((*duration)(&t.ReconnectWait), "reconnect-wait", "how long a new call waits for a reconnecting node")
	flags.Var((*duration)(&t.KeepAlive), "keep-alive", "time between signs of life on a long call's response")
	flags.Var((*duration)(&t.PluginTimeout), "plugin-timeout",
		"how long a plugin may take to start or to answer a health check")
	flags.Var((*duration)(&t.PeerSilence), "peer-silence", "silence after which the other brokers go on without one")
	flags.Var((*duration)(&t.DrainDelay), "drain-delay", "how long a stopping broker of a cluster still takes requests")
	flags.Var((*duration)(&t.Drain), "drain-timeout", "how long running requests may delay a stop")
}
