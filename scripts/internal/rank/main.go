// Rank measures Recall's ranking through a real broker's /mcp. Run it through
// scripts/rank, which puts nexusd next to it.
package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/scripts/internal/client"
	"github.com/nexusd/nexusd/scripts/internal/script"
)

func main() { script.Main("rank", nil, run) }

func run(ctx context.Context, dirs []string) error {
	if len(dirs) == 0 || strings.HasPrefix(dirs[0], "-") {
		return errors.New("usage: scripts/rank DIR...\nEach DIR is a collection (corpus.jsonl, queries.jsonl and " +
			"qrels.tsv), or holds some")
	}
	for _, dir := range dirs {
		corpora, _ := filepath.Glob(filepath.Join(dir, "*", "corpus.jsonl")) // none, if the name is no pattern
		if len(corpora) == 0 {
			corpora = []string{filepath.Join(dir, "corpus.jsonl")}
		}
		for _, corpus := range corpora {
			if err := measure(ctx, filepath.Dir(corpus)); err != nil {
				return err
			}
		}
	}
	return nil
}

// broker is what "nexusd demo --json" prints.
type broker struct {
	URL     string `json:"mcp_url"`
	Token   string `json:"token"`
	DataDir string `json:"data_dir"`
}

func nexusd(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, script.Path("nexusd"), args...)
	cmd.Stderr = os.Stderr
	cmd.Cancel = func() error { return cmd.Process.Signal(os.Interrupt) }
	return cmd
}

func measure(ctx context.Context, dir string) error {
	c, err := readCollection(dir)
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	demo := nexusd(ctx, "demo", "--json", "--listen", "127.0.0.1:0")
	output, err := demo.StdoutPipe()
	if err == nil {
		err = demo.Start()
	}
	if err != nil {
		return err
	}
	defer demo.Wait()
	defer stop()
	var b broker
	if err := json.NewDecoder(output).Decode(&b); err != nil {
		return fmt.Errorf("the broker did not start: %w", err)
	}
	ids, err := b.load(ctx, c.documents)
	if err != nil {
		return err
	}
	api := client.New(client.Options{Endpoint: strings.TrimSuffix(b.URL, "/mcp"), MCPToken: b.Token})
	var ndcg, recall float64
	for _, query := range c.queries {
		ranking, err := search(ctx, api, query.Text, ids)
		if err != nil {
			return fmt.Errorf("query %s: %w", query.ID, err)
		}
		n, r := score(ranking, c.grades[query.ID])
		ndcg += n
		recall += r
	}
	count := float64(len(c.queries))
	fmt.Printf("%s: nDCG@%d %.4f, recall@%d %.4f (%d documents, %d queries)\n", filepath.Base(dir), depth, ndcg/count,
		depth, recall/count, len(c.documents), len(c.queries))
	return nil
}

// load imports the documents, and returns their ids by file name.
// The names hold no word, so that they cannot help the search.
func (b broker) load(ctx context.Context, documents []record) (map[string]string, error) {
	dir := filepath.Join(filepath.Dir(b.DataDir), "corpus")
	ids := map[string]string{}
	if err := os.Mkdir(dir, 0o700); err != nil {
		return nil, err
	}
	for i, document := range documents {
		name := fmt.Sprintf("9%09d.md", i)
		text := document.Text + "\n"
		ids[name] = document.ID
		if document.Title != "" {
			text = "# " + document.Title + "\n\n" + text
		}
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			return nil, err
		}
	}
	printed, err := nexusd(ctx, "recall", "import", dir, "--data-dir", b.DataDir).Output()
	if err == nil && !bytes.Contains(printed, []byte(" 0 left out")) {
		fmt.Fprintf(os.Stderr, "%s", printed)
	}
	return ids, err
}

func search(ctx context.Context, api *client.Client, text string, ids map[string]string) (ranking []string, err error) {
	arguments := mcp.Encode(map[string]any{"query": text, "max_results": depth})
	result := api.Call(ctx, "recall_search", string(arguments))
	var found struct{ Results []struct{ Path string } }
	if err := cmp.Or(result.Err(), json.Unmarshal(result.Structured, &found)); err != nil {
		return nil, fmt.Errorf("the search failed: %w", err)
	}
	for _, hit := range found.Results {
		ranking = append(ranking, ids[filepath.Base(hit.Path)])
	}
	return ranking, nil
}
