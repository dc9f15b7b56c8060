package agentlink

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"

	"github.com/nexusd/nexusd/agentlink/internal/tunnel"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/private"
	"github.com/nexusd/nexusd/internal/trust"
	"github.com/nexusd/nexusd/internal/wire"
)

const identityFormat = 1

// ErrNotPaired reports a state directory that holds no identity.
var ErrNotPaired = errors.New("this node is not paired")

// Identity is what pairing leaves in the state directory.
type Identity struct {
	Format   int    `json:"format"`
	Endpoint string `json:"endpoint"`
	BrokerID string `json:"broker_id"`
	NodeID   string `json:"node_id"`
	// Name is the node's name when it was paired.
	Name  string `json:"name"`
	Token string `json:"device_token"`
	// CA is the pinned certificate, in PEM. Empty means the system's roots.
	CA string `json:"ca,omitempty"`
}

func identityPath(stateDir string) string { return filepath.Join(stateDir, "identity.json") }

// LoadIdentity reads the identity in stateDir.
func LoadIdentity(stateDir string) (Identity, error) {
	var identity Identity
	path := identityPath(stateDir)
	data, err := private.ReadFile(path)
	if errors.Is(err, os.ErrNotExist) {
		return identity, fmt.Errorf(
			`%w (no identity in %s): run "nexusd pair" on the broker, then the command that it prints`, ErrNotPaired,
			stateDir)
	}
	if err != nil {
		return identity, err
	}
	err = json.Unmarshal(data, &identity)
	if identity.Format > identityFormat {
		return identity, fmt.Errorf("%s was written by a newer agentlink; upgrade this one", path)
	}
	if err != nil || identity.Token == "" {
		return identity, fmt.Errorf("%s is damaged; remove it and pair again", path)
	}
	return identity, nil
}

// PairOptions holds what "nexusd pair" printed, and where to keep the outcome.
type PairOptions struct {
	StateDir string
	Endpoint string
	Code     string
	// Name defaults to the host name.
	Name string
	// CAPin is needed for a broker with a self-signed certificate.
	CAPin string
}

// Pair spends a pairing code and saves the node's identity, in place of any other.
func Pair(ctx context.Context, opts PairOptions) (Identity, error) {
	endpoint, err := tunnel.ParseEndpoint(opts.Endpoint)
	if err != nil {
		return Identity{}, err
	}
	identity := Identity{Format: identityFormat, Endpoint: endpoint.String()}
	var tlsConfig *tls.Config
	if opts.CAPin != "" {
		tlsConfig, err = trust.PinnedTLS(opts.CAPin, endpoint.Hostname(), func(ca string) { identity.CA = ca })
		if err != nil {
			return Identity{}, err
		}
	}

	// The code works once, so make sure first that its answer can be kept.
	if err := private.MkdirAll(opts.StateDir); err != nil {
		return Identity{}, fmt.Errorf("cannot create the state directory: %w", err)
	}
	file, err := private.CreateTemp(opts.StateDir, ".identity-*")
	if err != nil {
		return Identity{}, fmt.Errorf("cannot write to the state directory: %w", err)
	}
	defer file.Discard()

	hostname, _ := os.Hostname() // without one, the fallback serves
	request := wire.PairRequest{
		Code: strings.TrimSpace(opts.Code), DeviceID: "device_" + rand.Text(),
		Name: cmp.Or(opts.Name, hostname, "node"), Kind: wire.NodeKind,
	}
	var paired wire.PairResponse
	transport := tunnel.NewHTTPTransport(tlsConfig)
	err = identity.request(ctx, transport, http.MethodPost, wire.PairPath, mcp.Encode(request), &paired)
	if err != nil {
		return Identity{}, err
	}
	if paired.Node.ID == "" || paired.DeviceToken == "" {
		return Identity{}, errors.New("the answer holds no device token; is this a Nexusd broker?")
	}
	identity.NodeID, identity.Name, identity.Token = paired.Node.ID, paired.Node.Name, paired.DeviceToken
	identity.BrokerID = paired.BrokerID
	encoder := json.NewEncoder(file)
	encoder.SetIndent("", "  ")
	if err := encoder.Encode(identity); err != nil {
		return identity, err
	}
	return identity, file.Commit(identityPath(opts.StateDir)) // a crash leaves the old identity or the new
}

func (i Identity) request(
	ctx context.Context, transport http.RoundTripper, method, path string, body []byte, answer any,
) error {
	req, err := http.NewRequestWithContext(ctx, method, i.Endpoint+path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	req.Header.Set("Content-Type", "application/json")
	if i.Token != "" {
		req.Header.Set("Authorization", "Bearer "+i.Token)
	}
	client := http.Client{Transport: transport, CheckRedirect: wire.NoRedirects, Timeout: tunnel.DialTimeout}
	resp, err := client.Do(req)
	if err != nil {
		return fmt.Errorf("cannot reach %s: %w", i.Endpoint, tunnel.ExplainTLS(errors.Unwrap(err)))
	}
	defer resp.Body.Close()
	if resp.StatusCode/100 != 2 || json.NewDecoder(io.LimitReader(resp.Body, 1<<20)).Decode(answer) != nil {
		return fault.FromResponse(resp)
	}
	return nil
}
