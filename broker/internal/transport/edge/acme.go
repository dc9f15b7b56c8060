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

	"github.com/caddyserver/certmagic"
	"github.com/rs/zerolog"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

// startACME obtains and renews the certificate of a Domain in the background, until Close. It sets every field that
// certmagic would otherwise take from its globals.
func (e *Edge) startACME(dataDir string, log zerolog.Logger) error {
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

	var config *certmagic.Config
	e.acmeCache = certmagic.NewCache(certmagic.CacheOptions{
		Logger: logger, GetConfigForCert: func(certmagic.Certificate) (*certmagic.Config, error) { return config, nil },
	})
	config = certmagic.New(e.acmeCache, certmagic.Config{
		Storage: &certmagic.FileStorage{Path: filepath.Join(dataDir, "acme")}, Logger: logger,
		DefaultServerName: s.Domain, FallbackServerName: s.Domain,
		OnEvent: func(_ context.Context, event string, data map[string]any) error {
			if event == "cert_failed" || event == "cert_obtained" {
				problem, _ := data["error"].(error)
				e.renewal.Store(&problem)
			}
			return nil
		},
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

	var ctx context.Context
	ctx, e.stopACME = context.WithCancel(context.Background())
	if err := config.ManageAsync(ctx, []string{s.Domain}); err != nil {
		return fmt.Errorf("cannot manage a certificate for %s: %w", s.Domain, err)
	}
	return nil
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
