package agentlink

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/nexusd/nexusd/agentlink/internal/private"
	"github.com/nexusd/nexusd/internal/atomicfile"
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
	if err := json.Unmarshal(data, &identity); identity.Format > identityFormat {
		return identity, fmt.Errorf("%s was written by a newer agentlink; upgrade this one", path)
	} else if err != nil || identity.Token == "" {
		return identity, fmt.Errorf("%s is damaged; remove it and pair again", path)
	}
	return identity, nil
}

// saveTo writes the identity through file, a new one in stateDir, so that a crash
// leaves the old identity or the new.
func (i Identity) saveTo(file atomicfile.File, stateDir string) error {
	encoder := json.NewEncoder(file)
	encoder.SetIndent("", "  ")
	if err := encoder.Encode(i); err != nil {
		return err
	}
	return file.Commit(identityPath(stateDir))
}
