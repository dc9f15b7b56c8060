package broker

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/datadir"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/badger"
	"github.com/nexusd/nexusd/broker/internal/platform/store/postgres"
	"github.com/nexusd/nexusd/internal/fault"
)

// ErrRemoved ends the Run of a broker that the others have gone on without. Nothing that it held counts any more, so it
// must start again from New.
var ErrRemoved = cluster.ErrRemoved

// IsPassing reports whether New may succeed later with the same settings, because the database was away.
func IsPassing(err error) bool { return errors.Is(err, ErrRemoved) || fault.Is(err, fault.Unavailable) }

// openStore also joins the cluster, if there is one.
func (b *Broker) openStore() (err error) {
	c := b.config
	if c.Cluster.DatabaseURL == "" {
		b.store, err = badger.Open(c.DataDir, c.Log)
		return err
	}
	lock, err := datadir.Lock(c.DataDir)
	if err != nil {
		return err
	}
	b.unlockDir = lock.Unlock
	db, err := c.Cluster.open(c.DataDir, true)
	if err != nil {
		return err
	}
	b.store = db
	if err := datadir.MarkMember(c.DataDir); err != nil {
		return err
	}
	b.cluster, err = cluster.Join(cluster.Options{
		Store: db, URL: c.Cluster.PeerURL, Listen: c.Cluster.PeerListen, Version: c.Version,
		Silence: c.Timing.PeerSilence, MaxLag: c.Cluster.MaxLag, Log: c.Log,
		Format: store.Format(), Required: c.required(), Advised: c.advised(),
	})
	return err
}

// open starts a new cluster only if it may, and if the data directory has had no part in one. Whoever may not leaves
// nothing behind in a single broker's directory, which is often still there after a move.
func (c Cluster) open(dataDir string, mayCreate bool) (*postgres.Store, error) {
	single := datadir.CheckNotSingle(dataDir)
	if mayCreate && single != nil {
		return nil, single
	}
	if mayCreate && !datadir.IsMember(dataDir) {
		return postgres.Open(c.DatabaseURL, c.SealingKeyFile)
	}
	db, err := postgres.OpenExisting(c.DatabaseURL, c.SealingKeyFile)
	if errors.Is(err, postgres.ErrEmpty) && mayCreate {
		err = fmt.Errorf(`%w, but %s has been in a cluster; check --database-url, or fill the database with `+
			`"nexusd restore". To start a new cluster, give a new --data-dir`, err, dataDir)
	} else if errors.Is(err, postgres.ErrEmpty) {
		err = cmp.Or(single, fmt.Errorf("%w; check --database-url", err))
	}
	return db, err
}

// required are the settings in which the members of a cluster must agree. OAuth tokens, links and nodes name the URL.
func (c Config) required() map[string]string {
	plan, _ := c.Plan() // check has passed
	publicURL := "taken from --listen " + plan.Listen[0].At
	if plan.Public != nil {
		publicURL = plan.Public.String()
	}
	return map[string]string{"--public-url": publicURL}
}

// advised are the settings that should differ only while a rolling restart changes them.
func (c Config) advised() map[string]string {
	values := map[string]string{}
	for flag, value := range map[string]any{
		"--hold-changed-tools": c.HoldChangedTools, "--self-signed": c.SelfSigned,
		"--oidc-issuer": c.OIDC.Issuer, "--oidc-client-id": c.OIDC.ClientID, "--oidc-max-age": c.OIDC.MaxAge,
		"--oidc-admin-groups": c.OIDC.AdminGroups, "--oidc-member-groups": c.OIDC.MemberGroups,
		"--oidc-auditor-groups": c.OIDC.AuditorGroups, "--oidc-groups-claim": c.OIDC.GroupsClaim,
		"--max-request-size": c.Limits.RequestBytes, "--max-result-size": c.Limits.ResultBytes,
		"--max-node-tools": c.Limits.NodeTools, "--max-listed-tools": c.Limits.ListedTools,
		"--plugin-quota": c.Limits.PluginBytes, "--audit-max-size": c.Limits.AuditBytes,
		"--audit-max-age": c.Timing.AuditAge, "--link-grace": c.Timing.Grace,
	} {
		values[flag] = fmt.Sprint(value)
	}
	return values
}

func (b *Broker) closeStore() (err error) {
	b.cluster.Leave()
	if b.store != nil {
		err = b.store.Close()
	}
	if b.unlockDir != nil {
		err = errors.Join(err, b.unlockDir())
	}
	return err
}
