package agentlink

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"time"

	"github.com/gofrs/flock"
	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/agentlink/internal/tunnel"
	"github.com/nexusd/nexusd/internal/diag"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	pairingCheck diag.Check = "pairing"
	tokenCheck   diag.Check = "token"
	processCheck diag.Check = "process"

	remedyPair   = `Run "nexusd pair" on the broker, and here the command that it prints.`
	remedyUser   = "Run this command as the user that runs agentlink."
	remedyDoctor = `Run "nexusd doctor" on the broker.`
)

// The types of a Diagnosis and its options.
type (
	// Report is a list of findings.
	Report = diag.Report
	// Finding is the outcome of one check.
	Finding = diag.Finding
	// Level is how serious a finding is: "ok", "skipped", "warn" or "fail".
	Level = diag.Level
	// CheckName says what a finding is about.
	CheckName = diag.Check
	// Resolver looks up host names.
	Resolver = diag.Resolver
)

// DiagnoseOptions says which node to examine.
type DiagnoseOptions struct {
	StateDir string
	// Wait is how long an answer over UDP may take. It defaults to 3 s.
	Wait time.Duration
	// Resolver defaults to the system's.
	Resolver diag.Resolver
}

// Diagnosis is a node's state, and what stands between it and its broker.
type Diagnosis struct {
	NodeID   string `json:"node_id"`
	Name     string `json:"name"`
	Endpoint string `json:"endpoint"`
	// Running is whether a process uses the state directory, and Online whether the broker has the node's link.
	Running   bool   `json:"running"`
	Online    bool   `json:"online"`
	Transport string `json:"transport,omitempty"`
	// Shares are those of the process that runs.
	Shares []SharedFolder `json:"shares,omitempty"`
	diag.Report
}

// Diagnose takes each step that a link takes, but says no hello, so a link that is up stays as it is.
func Diagnose(ctx context.Context, opts DiagnoseOptions) Diagnosis {
	e, err := newDiagnoser(opts)
	if err != nil {
		return Diagnosis{Report: diag.NewReport([]diag.Finding{identityFinding(opts.StateDir, err)})}
	}
	routeFindings := e.checkRoute(ctx)
	running, err := isRunning(opts.StateDir)
	var shares []SharedFolder
	var shareFindings []diag.Finding
	if running {
		shares, shareFindings = recordedShares(opts.StateDir)
	}
	d := Diagnosis{
		NodeID: e.identity.NodeID, Name: cmp.Or(e.status.Name, e.identity.Name), Endpoint: e.identity.Endpoint,
		Running: running, Online: e.status.Online, Shares: shares,
		Report: diag.NewReport(routeFindings, []diag.Finding{e.checkProcess(running, err)}, shareFindings),
	}
	if d.Online {
		d.Transport = e.status.Transport
	}
	return d
}

func identityFinding(stateDir string, err error) diag.Finding {
	switch {
	case errors.Is(err, ErrNotPaired):
		return pairingCheck.Failed(remedyPair+" If it was paired as another user, or as a service, name that "+
			"--state-dir.", "This node is not paired: %s holds no identity.", stateDir)
	case errors.Is(err, os.ErrPermission):
		return pairingCheck.Failed(remedyUser, "The identity cannot be read: %v.", err)
	}
	return pairingCheck.Failed(remedyPair, "The identity cannot be used: %v.", err)
}

type diagnoser struct {
	identity Identity
	trust    *tls.Config
	route    diag.Route
	// status and skew are the broker's answer, if it has given one.
	status wire.NodeStatus
	skew   time.Duration
}

func newDiagnoser(opts DiagnoseOptions) (e *diagnoser, err error) {
	e = &diagnoser{route: diag.Route{Resolver: opts.Resolver, Wait: cmp.Or(opts.Wait, diag.DefaultWait)}}
	if e.identity, err = LoadIdentity(opts.StateDir); err != nil {
		return nil, err
	}
	if e.route.URL, err = tunnel.ParseEndpoint(e.identity.Endpoint); err != nil {
		return nil, err
	}
	if e.trust, err = tunnel.TLSConfig(e.identity.CA); err != nil {
		return nil, err
	}
	e.route.Proxy, err = http.ProxyFromEnvironment(&http.Request{URL: e.route.URL})
	return e, err
}

func (e *diagnoser) checkRoute(ctx context.Context) (findings []diag.Finding) {
	order := []diag.Check{diag.DNS, diag.Port, diag.TLS, tokenCheck, diag.WebSocket, diag.UDP, diag.Clock}
	// Each of these needs the one before it.
	for _, step := range []func(context.Context) diag.Finding{e.route.Resolve, e.connect, e.handshake, e.checkToken} {
		finding := step(ctx)
		findings = append(findings, finding)
		if finding.Level == diag.Fail {
			return append(findings, diag.Blocked(order[len(findings):]...)...)
		}
	}
	return append(findings, e.checkUpgrade(ctx), e.checkUDP(ctx), e.checkClock())
}

func (e *diagnoser) connect(ctx context.Context) diag.Finding {
	return e.route.Connect(ctx, "Start the broker, and open that port in each firewall on the way. "+remedyDoctor)
}

func (e *diagnoser) handshake(ctx context.Context) diag.Finding {
	_, finding := e.route.Handshake(ctx, e.trust,
		`Renew it on the broker, where "nexusd doctor" says how.`, func(issuer string) diag.Finding {
			if e.identity.CA != "" {
				return diag.TLS.Failed("If the broker has a new CA or certificate, pair again. "+
					"If not, another server or a TLS-inspecting proxy answers at its address.",
					"The certificate is from %.200q, not from the CA that was pinned at pairing.", issuer)
			}
			return diag.TLS.Failed("Have the broker serve its whole chain, and update this machine's CA certificates. "+
				"For a private CA, pair again with --ca-pin.",
				"The certificate is from %.200q, which this machine does not trust.", issuer)
		})
	return finding
}

func (e *diagnoser) checkToken(ctx context.Context) diag.Finding {
	start := time.Now()
	err := e.identity.request(ctx, e.route.Client(e.trust).Transport, http.MethodGet, wire.StatusPath, nil, &e.status)
	e.skew = diag.Skew(e.status.Time, start, time.Now())
	switch {
	case fault.Is(err, fault.Unauthorized):
		return tokenCheck.Failed(remedyPair+
			` If "nexusd node list" still has this node, a proxy drops the Authorization header.`,
			"The broker does not know this node's token. The node was removed, or this is another broker.")
	case err == nil && e.status.ID != e.identity.NodeID:
		err = errors.New("the answer is not about this node")
	case err == nil && !e.status.Enabled:
		return tokenCheck.Failed("On the broker, run: nexusd node enable "+e.identity.NodeID,
			"This node, or its user, is disabled.")
	}
	if err != nil {
		e.status = wire.NodeStatus{}
		return tokenCheck.Failed(remedyDoctor, "The broker could not be asked about this node: %s.", diag.Cause(err))
	}
	return tokenCheck.Passed("The broker accepts this node's token.")
}

func (e *diagnoser) checkUpgrade(ctx context.Context) diag.Finding {
	ctx, cancel := context.WithTimeout(ctx, diag.StepTimeout(e.route.Wait))
	defer cancel()
	session, err := wire.DialWebSocket(ctx, e.route.Client(e.trust).Transport, e.identity.Endpoint, e.identity.Token)
	if fault.Is(err, fault.RateLimited) {
		return diag.WebSocket.Failed("Stop the other processes that use this node's identity.",
			"The broker takes no further connection from this node.")
	}
	if err != nil {
		return diag.WebSocket.Failed(diag.PassUpgrades, "The link's WebSocket does not open: %s.", diag.Cause(err))
	}
	_ = session.Close() // never used
	return diag.WebSocket.Passed("The link's WebSocket opens.")
}

func (e *diagnoser) checkUDP(ctx context.Context) diag.Finding {
	if reason := tunnel.WhyNotQUIC(e.route.URL); reason != "" {
		return diag.UDP.Skipped("QUIC is not used, because %s.", reason)
	}
	if !e.status.QUIC {
		return diag.UDP.Skipped("The broker does not serve QUIC.")
	}
	return e.route.QUIC(ctx, e.trust)
}

func (e *diagnoser) checkClock() diag.Finding {
	if e.skew.Abs() > diag.ClockTolerance {
		return diag.Clock.Warned("On the machine whose clock is wrong, "+diag.SetClock+".",
			"The broker's clock is %s this machine's, so download links end too early or too late.",
			diag.Offset(e.skew))
	}
	return diag.Clock.Passed("This machine's clock agrees with the broker's.")
}

func (e *diagnoser) checkProcess(running bool, lockErr error) diag.Finding {
	switch {
	case lockErr != nil:
		return processCheck.Warned(remedyUser, "Cannot tell whether agentlink runs: %v.", lockErr)
	case running && e.status.Online:
		return processCheck.Passed("agentlink runs, and is linked.")
	case running && e.status.ID == "":
		return processCheck.Passed("agentlink runs.")
	case running && e.status.Warning != "":
		return processCheck.Failed("It dials again by itself once that is mended.",
			"agentlink runs, but the broker refuses its link. %s", e.status.Warning)
	case running:
		return processCheck.Failed("Mend any failure above; it dials again by itself. Otherwise its log says why.",
			"agentlink runs, but has no link.")
	case e.status.Online:
		return processCheck.Warned("If it has only just ended, look again. "+
			"Otherwise a copy of this state directory is in use: pair each machine by itself.",
			"No agentlink runs on this state directory, yet the broker has the node's link.")
	}
	return processCheck.Failed(`Start "agentlink run", or its service.`, "No agentlink runs on this state directory.")
}

func lockPath(stateDir string) string { return filepath.Join(stateDir, "running.lock") }

// markRunning holds a lock that ends with the process, however that ends. It is
// shared, because it is the broker that decides between two processes.
func markRunning(stateDir string, log zerolog.Logger) (unmark func()) {
	lock := flock.New(lockPath(stateDir))
	if err := lock.RLock(); err != nil {
		log.Warn().Err(err).Msg(`"agentlink status" will not see this process`)
	}
	return func() { _ = lock.Close() } // the process's end releases it too
}

// isRunning reports whether a process serves the node in stateDir.
func isRunning(stateDir string) (bool, error) {
	lock := flock.New(lockPath(stateDir), flock.SetFlag(os.O_RDWR))
	for range 3 { // another check may hold it for a moment
		free, err := lock.TryLock()
		switch {
		case errors.Is(err, os.ErrNotExist):
			return false, nil
		case err != nil:
			return false, err
		case free:
			return false, lock.Close()
		}
		time.Sleep(5 * time.Millisecond)
	}
	return true, nil
}
