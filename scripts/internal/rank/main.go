// Rank measures Recall's ranking through a real broker's /mcp. Run it through
// scripts/rank, which puts nexusd next to it.
package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, os.Args[1:])
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "rank:", err)
		os.Exit(1)
	}
}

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
	cmd := exec.CommandContext(ctx, filepath.Join(filepath.Dir(os.Args[0]), "nexusd"), args...)
	cmd.Stderr, cmd.Cancel = os.Stderr, func() error { return cmd.Process.Signal(os.Interrupt) }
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
	var ndcg, recall float64
	for _, query := range c.queries {
		ranking, err := b.search(ctx, query.Text, ids)
		if err != nil {
			return fmt.Errorf("query %s: %w", query.ID, err)
		}
		n, r := score(ranking, c.grades[query.ID])
		ndcg, recall = ndcg+n, recall+r
	}
	count := float64(len(c.queries))
	fmt.Printf("%s: nDCG@%d %.4f, recall@%d %.4f (%d documents, %d queries)\n", filepath.Base(dir), depth, ndcg/count,
		depth, recall/count, len(c.documents), len(c.queries))
	return nil
}

// load imports the documents, and returns their ids by file name. The names hold no word, so that they give nothing
// away.
func (b broker) load(ctx context.Context, documents []record) (map[string]string, error) {
	dir, ids := filepath.Join(filepath.Dir(b.DataDir), "corpus"), map[string]string{}
	if err := os.Mkdir(dir, 0o700); err != nil {
		return nil, err
	}
	for i, document := range documents {
		name, text := fmt.Sprintf("9%09d.md", i), document.Text+"\n"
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

func (b broker) search(ctx context.Context, text string, ids map[string]string) (ranking []string, err error) {
	body, err := json.Marshal(map[string]any{"jsonrpc": "2.0", "id": 1, "method": "tools/call",
		"params": map[string]any{
			"name": "recall_search", "arguments": map[string]any{"query": text, "max_results": depth},
		}})
	if err != nil {
		return nil, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, b.URL, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header = http.Header{
		"Authorization": {"Bearer " + b.Token}, "Content-Type": {"application/json"}, "Accept": {"application/json"},
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	var answer struct {
		Result struct {
			Content           []struct{ Text string }
			StructuredContent *struct{ Results []struct{ Path string } }
		}
	}
	if err := json.NewDecoder(response.Body).Decode(&answer); err != nil || answer.Result.StructuredContent == nil {
		return nil, errors.Join(fmt.Errorf("the search failed: %s %v", response.Status, answer.Result.Content), err)
	}
	for _, hit := range answer.Result.StructuredContent.Results {
		ranking = append(ranking, ids[filepath.Base(hit.Path)])
	}
	return ranking, nil
}
