package broker

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"syscall"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/access"
	"github.com/nexusd/nexusd/broker/internal/api"
	"github.com/nexusd/nexusd/broker/internal/audit"
	"github.com/nexusd/nexusd/broker/internal/edge"
	"github.com/nexusd/nexusd/broker/internal/owner"
	"github.com/nexusd/nexusd/broker/internal/store"
)

func (b *Broker) offerSetUp(ctx context.Context) {
	if b.config.ShowSetUpLink == nil || b.owner.Summary().User != "" {
		return
	}
	if link, err := b.owner.Reset(ctx, &access.Principal{Name: "broker"}, owner.Reset{}); err != nil {
		b.config.Log.Error().Err(err).Msg(`cannot make a set-up link; try "nexusd admin init"`)
	} else {
		b.config.ShowSetUpLink(link)
	}
}

// SignInLink returns a link that signs a browser in, once, while this broker runs. It is for a demonstration.
func (b *Broker) SignInLink() string { return b.owner.Invite() }

// ResetOwner sets up or recovers the owner's account of a broker that is stopped.
func ResetOwner(ctx context.Context, dataDir string, reset owner.Reset) (link SetUpLink, err error) {
	switch lock, err := os.Stat(filepath.Join(dataDir, store.LockFile)); {
	case err != nil && reset.Recover:
		return link, fmt.Errorf("no broker has used %s; name its --data-dir", dataDir)
	case err == nil && int(lock.Sys().(*syscall.Stat_t).Uid) != os.Geteuid(): // root would leave files that the broker cannot open
		return link, api.ErrOtherUser(dataDir)
	}
	db, err := store.Open(dataDir, zerolog.Nop())
	if err != nil {
		return link, err
	}
	defer func() { err = errors.Join(err, db.Close()) }()
	// The broker's own retention is not known here, so nothing is pruned.
	log, err := audit.Open(db, audit.Retention{Age: longestAuditAge, Bytes: math.MaxInt64}, zerolog.Nop())
	if err != nil {
		return link, err
	}
	defer log.Close()
	credentials, err := access.Open(db, "")
	if err != nil {
		return link, err
	}
	account, err := owner.Open(owner.Options{Store: db, Access: credentials, Audit: log, LinkLife: DefaultConfig().Timing.SetUpLinkTTL})
	if err != nil {
		return link, err
	}
	if link, err = account.Reset(ctx, credentials.Local(), reset); link.URL != "" && link.URL[0] == '/' { // it has never run
		link.URL = "http://" + edge.DefaultListen + link.URL
	}
	return link, err
}
