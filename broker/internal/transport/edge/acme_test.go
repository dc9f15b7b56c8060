package edge

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyserver/certmagic"
	"github.com/rs/zerolog"
	"go.uber.org/zap"
)

// refusingCA fails in the way that ends certmagic's retries.
type refusingCA struct{ asked []time.Time }

func (*refusingCA) IssuerKey() string { return "refusing" }

func (ca *refusingCA) Issue(context.Context, *x509.CertificateRequest) (*certmagic.IssuedCertificate, error) {
	ca.asked = append(ca.asked, time.Now())
	return nil, certmagic.ErrNoRetry{Err: errors.New("refused")}
}

func TestTheBrokerTriesAgainSlowlyWhenCertmagicGivesUp(t *testing.T) {
	storage := &certmagic.FileStorage{Path: t.TempDir()}
	synctest.Test(t, func(t *testing.T) {
		e, ca := new(Edge), new(refusingCA)
		e.settings.Domain = "broker.test"
		var config *certmagic.Config
		e.acmeCache = certmagic.NewCache(certmagic.CacheOptions{
			Logger:           zap.NewNop(),
			GetConfigForCert: func(certmagic.Certificate) (*certmagic.Config, error) { return config, nil },
		})
		defer e.acmeCache.Stop()
		config = certmagic.New(e.acmeCache, certmagic.Config{
			Storage: storage, Logger: zap.NewNop(), Issuers: []certmagic.Issuer{ca}, OnEvent: e.noteACMEEvent,
		})
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Hour)
		defer cancel()
		var log strings.Builder
		e.manageCertificate(ctx, config, zerolog.New(&log))

		var pauses []float64
		for i := 1; i < len(ca.asked); i++ {
			pauses = append(pauses, ca.asked[i].Sub(ca.asked[i-1]).Hours())
		}
		if got := fmt.Sprint(pauses); got != "[0.5 1 2 4 6 6]" {
			t.Errorf("the pauses in hours are %s", got)
		}
		problem := fmt.Sprint(e.RenewalProblem())
		if !strings.Contains(problem, "tries again at") || !strings.Contains(problem, "refused") ||
			!strings.Contains(log.String(), "will try again") {
			t.Errorf("the problem is %q, and the log has %s", problem, &log)
		}
	})
}
