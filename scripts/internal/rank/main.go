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
	"maps"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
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

const depth = 10

// record is a line of corpus.jsonl or queries.jsonl. BEIR's files say _id.
type record struct {
	ID          string `json:"id"`
	OtherID     string `json:"_id"`
	Title, Text string
}

type collection struct {
	documents, queries []record
	// grades is by query, and then by document.
	grades map[string]map[string]float64
}

// eachLine skips blank lines, and names the line of an error.
func eachLine(path string, read func(number int, line string) error) error {
	data, err := os.ReadFile(path)
	for i, line := range strings.Split(strings.TrimPrefix(string(data), "\ufeff"), "\n") {
		line = strings.TrimSpace(line)
		if line != "" {
			if err := read(i+1, line); err != nil {
				return fmt.Errorf("%s, line %d: %w", path, i+1, err)
			}
		}
	}
	return err
}

func readRecords(path string, into *[]record) error {
	return eachLine(path, func(_ int, line string) error {
		var r record
		err := json.Unmarshal([]byte(line), &r)
		r.ID = cmp.Or(r.ID, r.OtherID)
		*into = append(*into, r)
		return err
	})
}

func readCollection(dir string) (c collection, err error) {
	c.grades = map[string]map[string]float64{}
	err = cmp.Or(readRecords(filepath.Join(dir, "corpus.jsonl"), &c.documents),
		readRecords(filepath.Join(dir, "queries.jsonl"), &c.queries),
		eachLine(filepath.Join(dir, "qrels.tsv"), func(number int, line string) error {
			fields := strings.Split(line, "\t")
			grade, err := strconv.ParseFloat(fields[len(fields)-1], 64)
			switch {
			case err != nil && number == 1: // the header
			case err != nil || len(fields) != 3:
				return errors.New("it is not a query, a document and a grade, parted by tabs")
			case grade > 0 && c.grades[fields[0]] == nil:
				c.grades[fields[0]] = map[string]float64{fields[1]: grade}
			case grade > 0:
				c.grades[fields[0]][fields[1]] = grade
			}
			return nil
		}))
	c.queries = slices.DeleteFunc(c.queries, func(q record) bool { return c.grades[q.ID] == nil })
	if err == nil && len(c.queries) == 0 {
		err = fmt.Errorf("%s has no query with a relevant document", dir)
	}
	return c, err
}

// score returns nDCG and recall of one ranking, at the depth.
func score(ranking []string, grades map[string]float64) (ndcg, recall float64) {
	ideal := slices.Sorted(maps.Values(grades))
	slices.Reverse(ideal)
	var gain, best, found float64
	for rank := range depth {
		discount := math.Log2(float64(rank + 2))
		if rank < len(ranking) && grades[ranking[rank]] > 0 {
			gain += grades[ranking[rank]] / discount
			found++
		}
		if rank < len(ideal) {
			best += ideal[rank] / discount
		}
	}
	return gain / best, found / float64(len(grades))
}
