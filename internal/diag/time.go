package diag

import (
	"crypto/x509"
	"fmt"
	"time"
)

// ClockTolerance is one step of a second factor's codes, the first thing that a wrong clock breaks.
const ClockTolerance = 30 * time.Second

// SetClock is the fix for a wrong clock.
const SetClock = `turn on time synchronisation (with systemd: "sudo timedatectl set-ntp true")`

// Skew is how far another machine's clock is surely ahead of ours, or behind if
// negative. It showed theirs at some moment between asked and answered.
func Skew(theirs, asked, answered time.Time) time.Duration {
	return max(theirs.Sub(answered), 0) + min(theirs.Sub(asked), 0)
}

// Offset puts a Skew into words.
func Offset(skew time.Duration) string {
	if skew < 0 {
		return Span(skew) + " behind"
	}
	return Span(skew) + " ahead of"
}

// Span is a length of time, in the one unit that suits it.
func Span(d time.Duration) string {
	const day = 24 * time.Hour
	d = d.Abs()
	switch {
	case d >= 2*day:
		return fmt.Sprintf("%.0f days", d.Hours()/24)
	case d >= 2*time.Hour:
		return fmt.Sprintf("%.0f hours", d.Hours())
	case d >= 2*time.Minute:
		return fmt.Sprintf("%.0f minutes", d.Minutes())
	}
	return fmt.Sprintf("%.0f s", d.Seconds())
}

// CertificateSource says how a broker gets its certificate.
type CertificateSource string

// The sources.
const (
	NoTLS     CertificateSource = "none" // plain HTTP, on loopback or behind a proxy
	FromACME  CertificateSource = "acme"
	FromFiles CertificateSource = "files"
	FromOwnCA CertificateSource = "self-signed"
)

// EndsSoon reports an overdue renewal. Renewal is due with a third of the lifetime left, so a sixth is late.
func EndsSoon(leaf *x509.Certificate) bool {
	return time.Until(leaf.NotAfter) < min(14*24*time.Hour, leaf.NotAfter.Sub(leaf.NotBefore)/6)
}

// Lifetime checks a certificate's dates. renew is the fix for an old one.
func (c Check) Lifetime(leaf *x509.Certificate, renew string) Finding {
	left := time.Until(leaf.NotAfter)
	early := time.Until(leaf.NotBefore)
	switch {
	case early > 0:
		return c.Failed("This machine's clock is probably behind: "+SetClock+".",
			"The certificate is not valid for another %s.", Span(early))
	case left < 0:
		return c.Failed(renew+" If it is not that old, this machine's clock is ahead.",
			"The certificate expired %s ago.", Span(left))
	case EndsSoon(leaf):
		return c.Warned(renew, "The certificate expires in %s.", Span(left))
	}
	return c.Passed("The certificate is valid for another %s.", Span(left))
}
