package agentlink

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"time"

	"github.com/nexusd/nexusd/agentlink/internal/share"
	"github.com/nexusd/nexusd/internal/lenient"
	"github.com/nexusd/nexusd/internal/mcp"
)

const (
	defaultMatches = 100
	maxMatches     = 1_000
	findTime       = 10 * time.Second
)

func findTool(folders *share.Folders) Tool {
	schema := mcp.Raw(`{"type":"object","properties":{"name":{"type":"string","description":"Glob"},` +
		`"contains":{"type":"string"},"path":{"type":"string","description":"Default: all shares"},` +
		`"cursor":{"type":"string"},` + countSchema("max_results", defaultMatches, maxMatches) + `}}`)
	input := lenient.Compile(schema)
	return Tool{
		Name: "file_find", Description: "Search shared folders for files by name, or for lines that contain a text.",
		InputSchema: schema, ReadOnly: true,
		Handler: func(ctx context.Context, call *Call) (json.RawMessage, error) {
			var args struct {
				Name, Contains, Path, Cursor string
				MaxResults                   uint64 `json:"max_results"`
			}
			// A misspelt filter would otherwise pass for a search that everything matches.
			if err := readKnownArguments(input, call, &args); err != nil {
				return nil, err
			}
			if args.Name == "" && args.Contains == "" {
				return nil, errors.New(`name or contains is required; the name "*" finds everything`)
			}
			found, err := folders.Find(ctx, share.Query{
				Path: args.Path, Name: args.Name, Contains: args.Contains, Cursor: args.Cursor,
				Limit:    int(min(cmp.Or(args.MaxResults, defaultMatches), maxMatches)),
				Deadline: time.Now().Add(findTime),
			})
			return Structured(found), err
		},
	}
}
