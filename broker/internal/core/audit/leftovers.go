package audit

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/nexusd/nexusd/internal/atomicfile"
)

const leftoversFile = "audit-unwritten"

// leftovers are the records that a broker of a cluster could not write before it stopped, because the database was away
// or the others had removed it. They wait in its data directory for its next start.
type leftovers struct {
	Doubt   doubt      `json:"doubt"`
	Entries []leftover `json:"entries"`
}

type leftover struct {
	Record     Record `json:"record"`
	Share      string `json:"share,omitzero"`
	Management bool   `json:"management,omitzero"`
}

// keepLeftovers needs l.writing.
func (l *Log) keepLeftovers() error {
	kept := leftovers{Doubt: l.doubt}
	l.mu.Lock()
	for _, e := range l.queued {
		kept.Entries = append(kept.Entries, leftover{e.Record, e.Share, e.management})
	}
	l.mu.Unlock()
	if len(kept.Entries) == 0 {
		return nil
	}
	data, err := json.Marshal(kept)
	if err != nil {
		return err
	}
	sealed := l.store.Keyring().Sealer(leftoversFile).Seal(data, "")
	return atomicfile.WriteFile(filepath.Join(l.dataDir, leftoversFile), sealed, 0o600)
}

func (l *Log) takeUpLeftovers() error {
	path := filepath.Join(l.dataDir, leftoversFile)
	sealed, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	var kept leftovers
	data, err := l.store.Keyring().Sealer(leftoversFile).Open(sealed, "")
	if err != nil || json.Unmarshal(data, &kept) != nil {
		return fmt.Errorf("%s has audit records of another cluster, or is damaged; move it away to start without them",
			path)
	}
	l.writing.Lock()
	defer l.writing.Unlock()
	l.mu.Lock()
	for _, e := range kept.Entries {
		e.Record.Share = e.Share
		l.queued = append(l.queued, entry{e.Record, e.Management})
	}
	l.mu.Unlock()
	l.doubt = kept.Doubt
	l.writeQueued()
	return os.Remove(path) // Close keeps what is still left
}
