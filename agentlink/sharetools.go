package agentlink

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/nexusd/nexusd/agentlink/internal/publish"
	"github.com/nexusd/nexusd/agentlink/internal/share"
)

const (
	defaultEntries = 500
	maxEntries     = 5_000
	defaultRead    = 128 << 10
	maxRead        = 2 << 20

	pathSchema = `"path":{"type":"string","description":"Absolute, or relative to the node's first shared folder."}`
)

// shareArgs holds the arguments of all three tools.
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
		return Tool{
			Name: name, Description: description, InputSchema: json.RawMessage(schema + "}"), ReadOnly: true,
			Handler: func(ctx context.Context, call *Call) (json.RawMessage, error) {
				args, err := parseShareArgs(call.Arguments, needsPath)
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
	return []Tool{
		tool("list_dir",
			"List a shared folder. Without a path, lists the first shared folder; agentdock_context names them all.",
			offsetSchema("entries")+","+countSchema("max_entries", defaultEntries, maxEntries), false, listDir),
		tool("read_file", "Read a UTF-8 text file in a shared folder. For other files, use file_publish.",
			offsetSchema("bytes")+","+countSchema("max_bytes", defaultRead, maxRead), true, readFile),
		tool("file_publish",
			"Get an expiring download URL for a snapshot of a shared file, or of a folder as a .tar.gz.",
			countSchema("retention_seconds", int(publish.DefaultRetention.Seconds()),
				int(publish.MaxRetention.Seconds())), true, publishFile),
	}
}

func offsetSchema(unit string) string {
	return `"offset":{"type":"integer","minimum":0,"description":"How many ` + unit +
		` to skip: the next_offset of a truncated result."}`
}

func countSchema(name string, defaultValue, maximum int) string {
	return fmt.Sprintf(`%q:{"type":"integer","minimum":1,"maximum":%d,"default":%d}`, name, maximum, defaultValue)
}

func parseShareArgs(raw json.RawMessage, needsPath bool) (shareArgs, error) {
	var args shareArgs
	err := json.Unmarshal(raw, &args)
	if typeErr, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		if typeErr.Field == "path" {
			return args, errors.New("path must be a string")
		}
		return args, fmt.Errorf("%s must be a whole number within the limits of the tool's schema", typeErr.Field)
	}
	args.Path = cmp.Or(args.Path, new(string))
	if needsPath && *args.Path == "" {
		return args, errors.New("path is required")
	}
	return args, err
}

func listDir(_ context.Context, _ *Call, item *share.Item, args shareArgs) (json.RawMessage, error) {
	listing, err := item.List(int(min(args.Offset, 1<<30)),
		int(min(cmp.Or(args.MaxEntries, defaultEntries), maxEntries)))
	return Structured(listing), err
}

func readFile(_ context.Context, _ *Call, item *share.Item, args shareArgs) (json.RawMessage, error) {
	text, err := item.ReadText(int64(min(args.Offset, 1<<62)), int(min(cmp.Or(args.MaxBytes, defaultRead), maxRead)))
	return Structured(text), err
}

// published is the result of file_publish.
type published struct {
	publish.File
	HiddenLeftOut int    `json:"hidden_left_out,omitempty"`
	Note          string `json:"note,omitempty"`
}

func publishFile(ctx context.Context, call *Call, item *share.Item, args shareArgs) (json.RawMessage, error) {
	var result published
	write := func(w io.Writer) (err error) {
		result.HiddenLeftOut, err = item.WriteSnapshot(w)
		return err
	}
	file, err := call.files.Add(ctx, publish.Source{
		Name: item.SnapshotName(), Archive: item.Info.IsDir(), Write: write, Credential: call.credential,
		Retention: time.Duration(args.Retention) * time.Second,
	})
	if err != nil {
		return nil, err
	}
	result.File = file
	if result.HiddenLeftOut > 0 {
		result.Note = "Hidden files and folders are left out, unless agentlink runs with --share-hidden."
	}
	return Structured(result), nil
}
