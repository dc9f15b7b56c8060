package registry

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/internal/atomicfile"
	"github.com/nexusd/nexusd/internal/private"
)

const recordFormat = 1

// record is all that the broker has said about one server. It is one file, so
// that a change is one rename, and no server's file holds another's variables.
type record struct {
	Format int    `json:"format"`
	Name   string `json:"name"`
	// Added is nil for a server of the node's user.
	Added     *mcpconfig.Dynamic `json:"added,omitempty"`
	Disabled  bool               `json:"disabled,omitempty"`
	Variables map[string]string  `json:"variables,omitempty"`
}

// file is hashed, because a user's own names may hold any character, or differ only in case.
func (rec record) file() string {
	origin := "added"
	hash := sha256.Sum256([]byte(rec.Name))
	if rec.Added == nil {
		origin = "local"
	}
	return fmt.Sprintf("%s-%x.json", origin, hash[:12])
}

func readRecords(dir string) ([]record, error) {
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return nil, err
	}
	var records []record
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		switch {
		case strings.HasPrefix(entry.Name(), private.TempPrefix):
			_ = os.Remove(path) // a crash left it; the next start tries again
		case filepath.Ext(path) == ".json":
			rec, err := readRecord(path)
			if err != nil {
				return nil, err
			}
			records = append(records, rec)
		}
	}
	slices.SortFunc(records, func(a, b record) int { return cmp.Compare(a.Name, b.Name) })
	return records, nil
}

func readRecord(path string) (rec record, err error) {
	data, err := private.ReadFile(path)
	if err != nil {
		return rec, err
	}
	err = json.Unmarshal(data, &rec)
	if rec.Format > recordFormat {
		return rec, fmt.Errorf("%s was written by a newer agentlink; upgrade this one", path)
	}
	if err != nil || rec.file() != filepath.Base(path) || rec.Added != nil && rec.Added.Name != rec.Name {
		return rec, fmt.Errorf("%s is damaged; remove it, and set that MCP server up again", path)
	}
	return rec, nil
}

func (rec record) save(dir string) error {
	rec.Format = recordFormat
	return private.WriteJSON(filepath.Join(dir, rec.file()), rec)
}

func (rec record) remove(dir string) error {
	defer atomicfile.SyncDir(dir) // the change is made even where this fails
	if err := os.Remove(filepath.Join(dir, rec.file())); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	return nil
}
