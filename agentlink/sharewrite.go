package agentlink

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"

	"github.com/nexusd/nexusd/agentlink/internal/share"
	"github.com/nexusd/nexusd/internal/lenient"
	"github.com/nexusd/nexusd/internal/mcp"
)

func writeTool(folders *share.Folders) Tool {
	schema := mcp.Raw(`{"type":"object","properties":{` +
		`"path":{"type":"string","description":"Absolute, or relative to the first writable folder"},` +
		`"content":{"type":"string"},"overwrite":{"type":"boolean"}},"required":["path","content"]}`)
	input := lenient.Compile(schema)
	return Tool{
		Name: "file_write", Description: "Save a text as a file in a writable shared folder.",
		InputSchema: schema, destructive: true,
		Handler: func(_ context.Context, call *Call) (json.RawMessage, error) {
			var args struct {
				Path      string
				Content   *string
				Overwrite bool
			}
			// With "append" ignored, a file would lose its text.
			if err := readKnownArguments(input, call, &args); err != nil {
				return nil, err
			}
			if args.Path == "" || args.Content == nil {
				return nil, errors.New("path and content are required")
			}
			content := []byte(*args.Content)
			path, err := folders.Save(share.Target{Path: args.Path, Overwrite: args.Overwrite}, content)
			digest := sha256.Sum256(content)
			return Structured(struct {
				Path   string `json:"path"`
				Size   int    `json:"size_bytes"`
				SHA256 string `json:"sha256"`
			}{path, len(content), hex.EncodeToString(digest[:])}), err
		},
	}
}
