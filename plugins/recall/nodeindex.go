package recall

import (
	"encoding/json"
	"net/http"
	"strings"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/markdown"
)

const largestNodeIndex = 32 << 10

type nodeIndexRequest struct {
	// Project is the same from every node, so it chooses nothing.
	Project  string `json:"project"`
	MaxBytes int    `json:"max_bytes"`
}

// nodeIndex is the context index in parts, from which a node makes its own descriptions.
type nodeIndex struct {
	nodeIndexRequest
	Items      []nodeIndexItem `json:"items"`
	TotalBytes int             `json:"total_bytes"`
	Truncated  bool            `json:"truncated"`
	Omitted    int             `json:"omitted_count,omitempty"`
}

type nodeIndexItem struct {
	Path     string   `json:"path"`
	Kind     string   `json:"kind"`
	Title    string   `json:"title,omitempty"`
	Summary  string   `json:"summary,omitempty"`
	Keywords []string `json:"keywords,omitempty"`
	Aliases  []string `json:"aliases,omitempty"`
	Tags     []string `json:"tags,omitempty"`
	CardType string   `json:"card_type,omitempty"`
}

func (c *callbacks) contextIndex(req *http.Request, in nodeIndexRequest) (any, error) {
	in.MaxBytes = limit(in.MaxBytes, indexBytes, largestNodeIndex)
	index := nodeIndex{nodeIndexRequest: in, Items: []nodeIndexItem{}}
	qualified, err := c.recall.eachChosen(req.Context(), func(p catalog.Parsed, k kind) {
		item := nodeIndexItem{
			Path: p.Path, Kind: k.name, Title: p.Title(), CardType: p.Choice("card_type"),
			Keywords: itemsIn(p.Fields["keywords"]), Aliases: itemsIn(p.Fields["aliases"]),
			Tags: itemsIn(p.Fields["tags"]),
		}
		if k.summary > 0 {
			item.Summary = markdown.OneLine(summaryOf(p), k.summary)
		}
		encoded, _ := json.Marshal(item) // strings always encode
		if total := index.TotalBytes + len(encoded); total <= in.MaxBytes {
			index.Items, index.TotalBytes = append(index.Items, item), total
		}
	})
	index.Omitted = qualified - len(index.Items)
	index.Truncated = index.Omitted > 0
	return result{"context_index": index}, err
}

// itemsIn parts a list of the front matter.
func itemsIn(list string) (items []string) {
	for item := range strings.SplitSeq(markdown.OneLine(list, maxDescription), ",") {
		if !isBlank(item) {
			items = append(items, strings.TrimSpace(item))
		}
	}
	return items
}
