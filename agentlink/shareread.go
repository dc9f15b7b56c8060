package agentlink

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/klauspost/compress/s2"

	"github.com/nexusd/nexusd/agentlink/internal/publish"
	"github.com/nexusd/nexusd/agentlink/internal/share"
	"github.com/nexusd/nexusd/internal/lenient"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	defaultEntries = 500
	maxEntries     = 5_000
	defaultRead    = 128 << 10
	maxRead        = 2 << 20

	pathSchema   = `"path":{"type":"string","description":"Absolute, or relative to the first shared folder"}`
	offsetSchema = `"offset":{"type":"integer","minimum":0}`
)

// shareArgs holds the arguments of the tools that read one path.
type shareArgs struct {
	Path       *string `json:"path"`
	Offset     uint64  `json:"offset"`
	MaxEntries uint64  `json:"max_entries"`
	MaxBytes   uint64  `json:"max_bytes"`
	Retention  uint32  `json:"retention_seconds"`
}

func shareTools(folders *share.Folders) []Tool {
	type action func(context.Context, *Call, *share.Item, shareArgs) (json.RawMessage, error)
	tool := func(name, description, properties string, needsPath bool, act action) Tool {
		schema := `{"type":"object","properties":{` + pathSchema + `,` + properties + `}`
		if needsPath {
			schema += `,"required":["path"]`
		}
		schema += "}"
		input := lenient.Compile(mcp.Raw(schema))
		return Tool{
			Name: name, Description: description, InputSchema: mcp.Raw(schema), ReadOnly: true,
			Handler: func(ctx context.Context, call *Call) (json.RawMessage, error) {
				const depth = 1 // no argument is a list or an object
				args, err := parseShareArgs(input.Read(mcp.AsObject(call.Arguments), depth).JSON(), needsPath)
				if err != nil {
					return nil, err
				}
				item, err := folders.Open(*args.Path)
				if err != nil {
					return nil, err
				}
				defer item.Close()
				return act(ctx, call, item, args)
			},
		}
	}
	tools := []Tool{
		tool("list_dir", "List the files in a shared folder, by default the first.",
			offsetSchema+","+countSchema("max_entries", defaultEntries, maxEntries), false, listDir),
		tool("read_file", "Read a shared UTF-8 text file, from a byte offset. For other files, use file_publish.",
			offsetSchema+","+countSchema("max_bytes", defaultRead, maxRead), true, readFile),
		tool(wire.PublishTool,
			"Get an expiring URL at which anyone can download a snapshot of a shared file or folder (.tar.gz).",
			countSchema("retention_seconds", int(publish.DefaultRetention.Seconds()),
				int(publish.MaxRetention.Seconds())), true, publishFile),
		findTool(folders),
	}
	if folders.Writable() {
		tools = append(tools, writeTool(folders))
	}
	return tools
}

func countSchema(name string, defaultValue, maximum int) string {
	return fmt.Sprintf(`%q:{"type":"integer","minimum":1,"maximum":%d,"default":%d}`, name, maximum, defaultValue)
}

func parseShareArgs(raw json.RawMessage, needsPath bool) (shareArgs, error) {
	var args shareArgs
	if err := decodeArguments(raw, &args); err != nil {
		return args, err
	}
	args.Path = cmp.Or(args.Path, new(string))
	if needsPath && *args.Path == "" {
		return args, errors.New("path is required")
	}
	return args, nil
}

func listDir(_ context.Context, _ *Call, item *share.Item, args shareArgs) (json.RawMessage, error) {
	listing, err := item.List(int(min(args.Offset, 1<<30)),
		int(min(cmp.Or(args.MaxEntries, defaultEntries), maxEntries)))
	if shares := item.Shares(); *args.Path == "" && (len(shares) > 1 || listing.Writable) {
		listing.Shares = shares
	}
	return Structured(listing), err
}

func readFile(_ context.Context, _ *Call, item *share.Item, args shareArgs) (json.RawMessage, error) {
	text, err := item.ReadText(int64(min(args.Offset, 1<<62)), int(min(cmp.Or(args.MaxBytes, defaultRead), maxRead)))
	return Structured(text), err
}

// published is the result of file_publish.
type published struct {
	publish.File
	// Modified and Mode are those of a file. A folder's are in its archive.
	Modified      time.Time    `json:"modified,omitzero"`
	Mode          string       `json:"mode,omitempty"`
	HiddenLeftOut int          `json:"hidden_left_out,omitempty"`
	LeftOut       wire.LeftOut `json:"left_out,omitzero"`
	Note          string       `json:"note,omitempty"`
}

func publishFile(ctx context.Context, call *Call, item *share.Item, args shareArgs) (json.RawMessage, error) {
	var result published
	source := publish.Source{
		Name: item.SnapshotName(), Archive: item.Info.IsDir(), Credential: call.credential,
		Retention: time.Duration(args.Retention) * time.Second,
		Write: func(w io.Writer) (err error) {
			result.LeftOut, err = item.WriteSnapshot(w)
			result.HiddenLeftOut, result.LeftOut.Hidden = result.LeftOut.Hidden, 0
			return err
		},
	}
	// A copy reads at once and is verified, so it needs no second file on the disk. For a folder gzip would be
	// too slow, and S2 still removes the tar's headers and padding, which outweigh small files.
	switch copyKey := mcp.AsObject(call.extra).Object("_meta").Text(wire.MetaCopy); {
	case copyKey != "" && source.Archive:
		source.Key = fmt.Sprintf("%.64s", copyKey)
		source.Name = strings.TrimSuffix(source.Name, ".gz") + ".s2"
		source.Write = func(w io.Writer) (err error) {
			compressed := s2.NewWriter(w, s2.WriterConcurrency(1))
			result.LeftOut, err = item.WriteTar(compressed)
			return cmp.Or(err, compressed.Close())
		}
	case copyKey != "":
		source.Origin = item.Path
	}
	file, err := call.files.Add(ctx, source)
	if err != nil {
		return nil, err
	}
	result.File = file
	if !source.Archive {
		result.Mode = fmt.Sprintf("%04o", item.Mode())
		if modified := item.Info.ModTime().UTC(); modified.Year() >= 0 && modified.Year() <= 9999 { // as JSON demands
			result.Modified = modified
		}
	}
	if result.HiddenLeftOut > 0 {
		result.Note = "Hidden files and folders are left out, unless agentlink runs with --share-hidden."
	}
	return Structured(result), nil
}
