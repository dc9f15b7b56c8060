package store

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// splitManagementRecords turns format 1 into 2. It moves the management records of each audit batch to a key of their
// own. It shares no code with package audit, whose format may change again.
func splitManagementRecords(ctx context.Context, s Store) error {
	const maxKeys = 256 // in one transaction
	const maxBytes = 4 << 20
	for after := ""; ; {
		var last string
		err := s.Update(ctx, func(tx Tx) error {
			tx.Raise(Routine)
			var keys []string
			err := tx.ScanKeys("audit/", after, Ascending, func(key string) (bool, error) {
				keys = append(keys, key)
				return len(keys) < maxKeys, nil
			})
			for read := 0; len(keys) > 0 && err == nil && read <= maxBytes; keys = keys[1:] {
				var size int
				last = keys[0]
				size, err = splitBatch(tx, last)
				read += size
			}
			return err
		})
		if err != nil || last == "" {
			return err
		}
		after = last
	}
}

// splitBatch numbers the lines, so that the two parts can be read in their order. It returns the bytes that it read.
func splitBatch(tx Tx, key string) (int, error) {
	fields := strings.Split(key, "/")
	if len(fields) != 3 { // it has been split
		return 0, nil
	}
	batch, err := tx.Get(key)
	if err != nil {
		return 0, err
	}
	var management, rest []byte
	for position, line := range slices.Collect(bytes.Lines(batch)) {
		into := &rest
		if isManagementRecord(line) {
			into = &management
		}
		*into = fmt.Appendf(*into, "%s,\"n\":%d}\n", bytes.TrimSuffix(line, []byte("}\n")), position)
	}
	if management == nil {
		return len(batch), nil
	}
	keyOf := func(lines []byte) string { return fmt.Sprintf("%s/%s/%d", fields[0], fields[1], len(lines)) }
	err = errors.Join(tx.Delete(key), tx.Set(keyOf(management)+"/management", management))
	if rest != nil {
		err = errors.Join(err, tx.Set(keyOf(rest), rest))
	}
	return len(batch), err
}

func isManagementRecord(line []byte) bool {
	var r struct {
		WhoID                string `json:"who_id"`
		Action, Via, Outcome string
	}
	if json.Unmarshal(line, &r) != nil {
		return false
	}
	family, _, _ := strings.Cut(r.Action, ".")
	byOwner := r.WhoID == "local" || strings.HasPrefix(r.WhoID, "api_") || strings.HasPrefix(r.WhoID, "signin_")
	if r.Via != "" || family == "route" { // a plugin's own record, or a request to one of its routes
		return byOwner && (family == r.Via || family == "route") && r.Action != "call"
	}
	families := []string{"token", "grant", "pairing", "node", "owner", "plugin", "approval", "backup"}
	return slices.Contains(families, family) && r.Action != "node.request" && (byOwner || r.Outcome == "ok")
}
