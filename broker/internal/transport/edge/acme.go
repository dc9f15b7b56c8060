package edge

import (
	"cmp"
	"context"
	"crypto/x509"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/caddyserver/certmagic"
	"github.com/cenkalti/backoff/v5"
	"github.com/rs/zerolog"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/nexusd/nexusd/internal/clock"
)

const acmeFolder = "acme"

// startACME obtains and renews the certificate of a Domain in the background, until Close. It sets every field that
// certmagic would otherwise take from its globals.
func (e *Edge) startACME(home Home, log zerolog.Logger) error {
	s := e.settings
	logger := zap.New(zapBridge{log.With().Str("from", "acme").Logger()})
	template := certmagic.ACMEIssuer{
		CA: cmp.Or(s.ACMECA, certmagic.LetsEncryptProductionCA), Email: s.ACMEEmail, Agreed: true, Logger: logger,
		// Finding these ports taken, certmagic leaves the challenges to our listeners.
		AltHTTPPort: port(e.Redirects), AltTLSALPNPort: port(e.Listener),
	}
	template.ListenHost, _, _ = net.SplitHostPort(s.Listen)
	if template.CA == certmagic.LetsEncryptProductionCA && net.ParseIP(s.Domain) != nil {
		template.Profile = "shortlived" // its only profile for addresses
	}
	if s.ACMECARoot != "" {
		roots, err := os.ReadFile(s.ACMECARoot)
		if err != nil {
			return fmt.Errorf("--acme-ca-root: %w", err)
		}
		template.TrustedRoots = x509.NewCertPool()
		if !template.TrustedRoots.AppendCertsFromPEM(roots) {
			return fmt.Errorf("--acme-ca-root: %s holds no PEM certificate", s.ACMECARoot)
		}
	}

	var storage certmagic.Storage = &certmagic.FileStorage{Path: filepath.Join(home.DataDir, acmeFolder)}
	closeStorage := func() {}
	if home.Cluster != nil {
		shared := newSharedStorage(home)
		storage, closeStorage = shared, shared.close
	}
	var config *certmagic.Config
	e.acmeCache = certmagic.NewCache(certmagic.CacheOptions{
		Logger: logger, GetConfigForCert: func(certmagic.Certificate) (*certmagic.Config, error) { return config, nil },
	})
	config = certmagic.New(e.acmeCache, certmagic.Config{
		Storage: storage, Logger: logger,
		DefaultServerName: s.Domain, FallbackServerName: s.Domain, OnEvent: e.noteACMEEvent,
	})
	issuer := certmagic.NewACMEIssuer(config, template)
	config.Issuers = []certmagic.Issuer{issuer}

	e.TLS.GetCertificate = config.GetCertificate
	e.TLS.NextProtos = append(e.TLS.NextProtos, config.TLSConfig().NextProtos...)
	e.Redirect = issuer.HTTPChallengeHandler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		target := *s.public
		target.Path, target.RawPath, target.RawQuery = r.URL.Path, r.URL.RawPath, r.URL.RawQuery
		http.Redirect(w, r, target.String(), http.StatusPermanentRedirect)
	}))

	ctx, cancel := context.WithCancel(context.Background())
	var obtaining sync.WaitGroup
	obtaining.Go(func() { e.manageCertificate(ctx, config, log) })
	e.stopACME = func() {
		cancel()
		obtaining.Wait()
		closeStorage()
	}
	return nil
}

func (e *Edge) noteACMEEvent(_ context.Context, event string, data map[string]any) error {
	switch event {
	case "cert_obtaining":
		e.askedCA.Store(true)
	case "cert_failed", "cert_obtained":
		problem, _ := data["error"].(error)
		e.renewal.Store(&problem)
	}
	return nil
}

// manageCertificate tries until the cache has a certificate, which certmagic then renews. Its own retries for the
// first one end after 30 days, or when the staging CA agrees and the real one does not, and never begin if storage
// fails.
func (e *Edge) manageCertificate(ctx context.Context, config *certmagic.Config, log zerolog.Logger) {
	local := backoff.ExponentialBackOff{InitialInterval: 2 * time.Second, MaxInterval: 10 * time.Minute, Multiplier: 2}
	// A round that gives up early fails twice at the CA, and Let's Encrypt allows five failures an hour.
	remote := backoff.ExponentialBackOff{InitialInterval: 30 * time.Minute, MaxInterval: 6 * time.Hour, Multiplier: 2}
	for {
		err := config.ObtainCertAsync(ctx, e.settings.Domain) // blocks; does nothing if one is stored
		if err == nil {
			_, err = config.CacheManagedCertificate(ctx, e.settings.Domain)
		}
		if err == nil {
			e.renewal.Store(nil)
			err = e.acmeCache.RenewManagedCertificates(ctx) // a stored one may be due
		}
		if err == nil || ctx.Err() != nil {
			return
		}
		pauses := &local
		if e.askedCA.Swap(false) {
			pauses = &remote
		}
		pause := pauses.NextBackOff()
		next := time.Now().Add(pause)
		problem := fmt.Errorf("the broker tries again at %s, after this failure: %w", next.Format(time.RFC3339), err)
		e.renewal.Store(&problem)
		log.Error().Err(err).Time("next_attempt", next).Msg("no certificate yet; the broker will try again")
		if !clock.Sleep(ctx, pause) {
			return
		}
	}
}

// zapBridge sends certmagic's log to ours.
type zapBridge struct{ log zerolog.Logger }

func (zapBridge) Enabled(level zapcore.Level) bool { return level >= zapcore.InfoLevel }

func (b zapBridge) With(fields []zapcore.Field) zapcore.Core {
	return zapBridge{b.log.With().Fields(fieldMap(fields)).Logger()}
}

func (b zapBridge) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	if b.Enabled(entry.Level) {
		return checked.AddCore(entry, b)
	}
	return checked
}

func (b zapBridge) Write(entry zapcore.Entry, fields []zapcore.Field) error {
	level := zerolog.InfoLevel + zerolog.Level(min(entry.Level, zapcore.ErrorLevel)-zapcore.InfoLevel)
	b.log.WithLevel(level).Fields(fieldMap(fields)).Msg(entry.Message)
	return nil
}

func (zapBridge) Sync() error { return nil }

func fieldMap(fields []zapcore.Field) map[string]any {
	encoder := zapcore.NewMapObjectEncoder()
	for _, field := range fields {
		field.AddTo(encoder)
	}
	return encoder.Fields
}
