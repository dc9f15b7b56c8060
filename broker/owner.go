package broker

import (
	"context"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/owner"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/service/backup"
	"github.com/nexusd/nexusd/broker/internal/transport/edge"
)

func (b *Broker) offerSetUp(ctx context.Context) {
	if b.config.ShowSetUpLink == nil || b.owner.Summary().User != "" {
		return
	}
	if link, err := b.owner.Reset(ctx, &authn.Principal{Name: "broker"}, owner.Reset{}); err != nil {
		b.config.Log.Error().Err(err).Msg(`cannot make a set-up link; try "nexusd admin init"`)
	} else {
		b.config.ShowSetUpLink(link)
	}
}

// SignInLink returns a link that signs a browser in, once, while this broker runs. It is for a demonstration.
func (b *Broker) SignInLink() string { return b.owner.Invite() }

// ResetOwner sets up or recovers the owner's account of a broker that is stopped.
func ResetOwner(ctx context.Context, dataDir string, reset owner.Reset) (link SetUpLink, err error) {
	err = withStopped(dataDir, reset.Recover, func(db store.Store) error {
		if err := upgrade(backup.Source{Store: db, DataDir: dataDir}, nil, zerolog.Nop()); err != nil {
			return err
		}
		return withRecords(db, func(log *audit.Log, credentials *authn.Registry) error {
			account, err := owner.Open(owner.Options{
				Store: db, Credentials: credentials, Audit: log, LinkTTL: DefaultConfig().Timing.SetUpLinkTTL,
			})
			if err == nil {
				link, err = account.Reset(ctx, credentials.Local(), reset)
			}
			return err
		})
	})
	if link.URL != "" && link.URL[0] == '/' { // it has never run
		link.URL = "http://" + edge.DefaultListen + link.URL
	}
	return link, err
}
