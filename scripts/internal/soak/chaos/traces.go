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

// gatherTraces returns where each mark has been left: on nodes, and in Recall's documents.
func (s *soak) gatherTraces(ctx context.Context) (map[string][]string, error) {
	traces := map[string][]string{}
	journal, err := os.ReadFile(s.journalPath())
	if err != nil {
		return nil, err
	}
	for line := range strings.Lines(string(journal)) {
		mark, node, _ := strings.Cut(strings.TrimSpace(line), " ")
		traces[mark] = append(traces[mark], node)
	}
	for _, path := range s.ledger.places(recallWrite) {
		answer := s.Client(0).Call(ctx, "recall_read", fmt.Sprintf(`{"path":%q}`, path))
		if answer.Code == fault.NotFound {
			continue
		}
		var read struct{ Recall struct{ Body string } }
		if err := cmp.Or(answer.Err(), json.Unmarshal(answer.Structured, &read)); err != nil {
			return nil, fmt.Errorf("cannot read %s back: %w", path, err)
		}
		for word := range strings.FieldsSeq(read.Recall.Body) {
			traces[word] = append(traces[word], path)
		}
	}
	return traces, nil
}
