// Command changes-plugin tells whether a file on a node has changed since it was
// last checked. It shows storage, settings, a route and a call to a node.
package main

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/nexusd/nexusd/sdk"
)

type settings struct {
	Keep int `json:"keep" jsonschema:"how many changes of each file to remember"`
}

type file struct {
	Node string `json:"node" jsonschema:"the node's id or name"`
	Path string `json:"path" jsonschema:"a text file in one of the node's shared folders"`
}

type history struct {
	file
	SHA256  string      `json:"sha256"`
	Changes []time.Time `json:"changes"`
}

type checkResult struct {
	Changed    bool      `json:"changed" jsonschema:"true the first time too"`
	LastChange time.Time `json:"last_change" jsonschema:"when a check first saw the present content"`
}

func main() { newPlugin().Serve() }

func newPlugin() *sdk.Plugin {
	p := sdk.New("changes")
	p.Description = "Notices when files on nodes change."
	p.Uses.Tools = []string{"read_file"}

	config := sdk.AddSettings(p, settings{Keep: 10})
	config.Apply = func(s settings) error {
		if s.Keep < 1 || s.Keep > 1000 {
			return sdk.Invalidf("keep must be from 1 to 1000.")
		}
		return nil
	}
	sdk.AddTool(p, sdk.Tool{
		Name: "file_changed", Description: "Tell whether a file has changed since it was last checked.", Harmless: true,
	},
		func(ctx context.Context, f file) (checkResult, error) { return check(ctx, f, config.Get().Keep) })
	p.Handle("GET /v1/changes", sdk.JSON(listHistories), sdk.Owner)
	return p
}

func check(ctx context.Context, f file, keep int) (checkResult, error) {
	// The call is made with the caller's scope, so a token learns nothing of other nodes.
	sum, err := checksum(ctx, f)
	if err != nil {
		return checkResult{}, err
	}
	key := fmt.Sprintf("file/%x", sha256.Sum256([]byte(f.Node+"\x00"+f.Path)))
	var result checkResult
	// If another call writes the key first, Update runs this function again.
	_, err = sdk.Update(ctx, func() ([]sdk.Op, error) {
		h, version, err := sdk.GetJSON[history](ctx, key)
		if err != nil {
			return nil, err
		}
		if h.SHA256 == sum {
			result = checkResult{LastChange: h.Changes[0]}
			return nil, nil
		}
		result = checkResult{Changed: true, LastChange: time.Now().UTC()}
		changes := append([]time.Time{result.LastChange}, h.Changes[:min(len(h.Changes), keep-1)]...)
		return []sdk.Op{sdk.PutJSON(key, history{f, sum, changes}).IfVersion(version)}, nil
	})
	return result, err
}

func checksum(ctx context.Context, f file) (string, error) {
	digest := sha256.New()
	for offset := int64(0); ; {
		result, err := sdk.CallTool(ctx, "read_file",
			map[string]any{"node_id": f.Node, "path": f.Path, "offset": offset})
		if err != nil {
			return "", err
		}
		var page struct {
			Content    string `json:"content"`
			NextOffset int64  `json:"next_offset"`
		}
		if result.IsError || json.Unmarshal(result.Structured, &page) != nil {
			return "", errors.New(result.Text())
		}
		digest.Write([]byte(page.Content))
		if page.NextOffset <= offset {
			return fmt.Sprintf("%x", digest.Sum(nil)), nil
		}
		offset = page.NextOffset
	}
}

func listHistories(ctx context.Context, _ struct{}) ([]history, error) {
	histories := []history{}
	for h, err := range sdk.DecodeJSON[history](sdk.Scan(ctx, sdk.Range{Prefix: "file/"})) {
		if err != nil {
			return nil, err
		}
		histories = append(histories, h)
	}
	return histories, nil
}
