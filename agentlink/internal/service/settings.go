package service

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/nexusd/nexusd/agentlink/internal/private"
)

const settingsFile = "service.json"

// Settings are what the service keeps of the shell that installed it. Variables
// may be keys, and every user can read a service's definition, so these are in
// the state directory.
type Settings struct {
	Dir string            `json:"dir"`
	Env map[string]string `json:"env"`
}

func (spec Spec) saveSettings() error {
	file, err := private.CreateTemp(spec.StateDir, ".service-*")
	if err != nil {
		return err
	}
	defer file.Discard()
	encoder := json.NewEncoder(file)
	encoder.SetIndent("", "  ")
	if spec.User != nil {
		err = private.Chown(file.File, spec.User)
	}
	if err := cmp.Or(err, encoder.Encode(spec.Settings)); err != nil {
		return err
	}
	return file.Commit(filepath.Join(spec.StateDir, settingsFile))
}

// LoadSettings reads those in stateDir.
func LoadSettings(stateDir string) (s Settings, err error) {
	data, err := private.ReadFile(filepath.Join(stateDir, settingsFile))
	if err = cmp.Or(err, json.Unmarshal(data, &s)); err != nil {
		return s, fmt.Errorf(`cannot read %s; run "agentlink service install" again: %w`, settingsFile, err)
	}
	return s, nil
}

// RemoveSettings removes those in stateDir, if it has any.
func RemoveSettings(stateDir string) error {
	if err := os.Remove(filepath.Join(stateDir, settingsFile)); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	return nil
}
