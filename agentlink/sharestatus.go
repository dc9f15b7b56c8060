package agentlink

import (
	"encoding/json"
	"os"
	"path/filepath"

	"github.com/nexusd/nexusd/agentlink/internal/share"
	"github.com/nexusd/nexusd/internal/diag"
	"github.com/nexusd/nexusd/internal/disk"
	"github.com/nexusd/nexusd/internal/mcp"
)

const (
	sharesCheck diag.Check = "shares"

	remedyWritable = "Give agentlink's user the right to write there. The packaged service also needs " +
		`ReadWritePaths=FOLDER, by "sudo systemctl edit agentlink". Then restart agentlink.`
)

// SharedFolder is a share of the running node.
type SharedFolder struct {
	Path     string `json:"path"`
	Writable bool   `json:"writable"`
	// Problem says why the system would not let a writable share be written, when the node started.
	Problem string `json:"problem,omitempty"`
}

func sharesPath(stateDir string) string { return filepath.Join(stateDir, "shares.json") }

// recordShares saves the shares for Diagnose, which runs in another process and knows no flags. forget is for when the
// node stops.
func recordShares(config Config, shares []share.Share) (forget func()) {
	forget = func() { _ = os.Remove(sharesPath(config.StateDir)) } // most often there is none
	if len(shares) == 0 {
		forget() // a crash may have left one
		return forget
	}
	var folders []SharedFolder
	for _, shared := range shares {
		folder := SharedFolder{Path: shared.Path, Writable: shared.Writable}
		if err := disk.CheckWritable(folder.Path); folder.Writable && err != nil {
			folder.Problem = err.Error()
			config.Log.Warn().Str("folder", folder.Path).Err(err).Msg("cannot write to this share. " + remedyWritable)
		}
		folders = append(folders, folder)
	}
	if err := os.WriteFile(sharesPath(config.StateDir), mcp.Encode(folders), 0o600); err != nil {
		config.Log.Warn().Err(err).Msg(`"agentlink status" will not see the shared folders`)
	}
	return forget
}

func recordedShares(stateDir string) (folders []SharedFolder, findings []diag.Finding) {
	data, err := os.ReadFile(sharesPath(stateDir))
	if err != nil || json.Unmarshal(data, &folders) != nil {
		return nil, nil
	}
	for _, folder := range folders {
		if folder.Problem != "" {
			findings = append(findings,
				sharesCheck.Warned(remedyWritable, "%s cannot be written: %s.", folder.Path, folder.Problem))
		}
	}
	return folders, findings
}
