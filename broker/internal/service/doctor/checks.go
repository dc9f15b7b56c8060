package doctor

import (
	"net"
	"net/url"

	"github.com/nexusd/nexusd/internal/diag"
	"github.com/nexusd/nexusd/internal/wire"
)

// renewals are the fixes for an old certificate.
var renewalFixes = map[diag.CertificateSource]string{
	diag.FromACME: "Let the CA reach ports 80 and 443 at the domain's address. " +
		"The broker keeps trying, and a restart tries at once.",
	diag.FromFiles: "Put a renewed pair in the files of --tls-cert and --tls-key. " +
		"A running broker reads them again by itself.",
	diag.FromOwnCA: "Restart the broker, which then issues a new one.",
}

func publicURL(e Edge) *url.URL {
	public, _ := url.Parse(e.PublicURL()) // the edge has checked it
	return public
}

func (d *Doctor) describe() diag.Finding {
	listen, public := d.Network.Addr.(*net.TCPAddr), publicURL(d.Network)
	switch local := wire.IsLoopback(public.Hostname()); {
	case local && !listen.IP.IsLoopback():
		return brokerCheck.Warned("Start it with --public-url, set to the address that clients and nodes use.",
			"nexusd %s listens on %s, but refuses other machines, because its public URL is %s.", d.Version, listen,
			public)
	case local:
		return brokerCheck.Passed("nexusd %s runs at %s, which only this machine can reach.", d.Version, public)
	}
	return brokerCheck.Passed("nexusd %s runs at %s, and listens on %s.", d.Version, public, listen)
}

func checkCertificate(e Edge) diag.Finding {
	leaf, source := e.Certificate()
	problem, renew := e.RenewalProblem(), renewalFixes[source]
	switch {
	case source == diag.NoTLS:
		return certificateCheck.Skipped("The broker serves plain HTTP, and has no certificate of its own.")
	case leaf == nil && problem != nil:
		return certificateCheck.Failed(renew, "There is no certificate: %.600s.", problem)
	case leaf == nil:
		return certificateCheck.Failed("Give it a minute. "+renew, "The CA has issued no certificate yet.")
	}
	finding := certificateCheck.Lifetime(leaf, renew)
	if problem == nil {
		return finding
	}
	judge := certificateCheck.Warned
	if finding.Level == diag.Fail {
		judge = certificateCheck.Failed
	}
	return judge(renew, "%s Its renewal fails: %.600s.", finding.Summary, problem)
}
