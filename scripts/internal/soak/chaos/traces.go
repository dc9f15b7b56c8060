//go:build linux

package chaos

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"strings"

	"github.com/nexusd/nexusd/internal/fault"
)

// collectMarks returns where each mark has been left: on nodes, and in Recall's documents.
func (s *soak) collectMarks(ctx context.Context) (map[string][]string, error) {
	marks := map[string][]string{}
	journal, err := os.ReadFile(s.journalPath())
	if err != nil {
		return nil, err
	}
	for line := range strings.Lines(string(journal)) {
		mark, node, _ := strings.Cut(strings.TrimSpace(line), " ")
		marks[mark] = append(marks[mark], node)
	}
	for _, path := range s.ledger.targets(recallWrite) {
		result := s.Client(0).Call(ctx, "recall_read", fmt.Sprintf(`{"path":%q}`, path))
		if result.Code == fault.NotFound {
			continue
		}
		var read struct{ Recall struct{ Body string } }
		if err := cmp.Or(result.Err(), json.Unmarshal(result.Structured, &read)); err != nil {
			return nil, fmt.Errorf("cannot read %s back: %w", path, err)
		}
		for word := range strings.FieldsSeq(read.Recall.Body) {
			marks[word] = append(marks[word], path)
		}
	}
	return marks, nil
}
