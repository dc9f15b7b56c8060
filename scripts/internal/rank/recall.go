package main

import (
	"bytes"
	"context"
	"fmt"
	"math"
	"os"
	"path/filepath"

	"gonum.org/v1/gonum/stat"
)

// result is how one query fared.
type result struct{ ndcg, recall float64 }

// measureRecall prints a line for each way to search, and returns what the last gains over words alone.
func measureRecall(ctx context.Context, b *broker, c collection, o options) (gain float64, err error) {
	ids, err := b.importDocuments(ctx, c.documents)
	if err != nil {
		return 0, err
	}
	queries := c.judged()
	fmt.Printf("%s: %d documents, %d queries\n", c.name, len(c.documents), len(queries))
	var before []result
	for _, way := range o.ways() {
		if err := b.configure(ctx, way.settings); err != nil {
			return 0, err
		}
		results := make([]result, len(queries))
		for i, query := range queries {
			ranking, err := b.search(ctx, query.Text, way.mode, ids)
			if err != nil {
				return 0, fmt.Errorf("query %s: %w", query.ID, err)
			}
			results[i].ndcg, results[i].recall = score(ranking, c.grades[query.ID])
		}
		for _, part := range o.parts(queries) {
			fmt.Printf("  %-9s%s%s\n", way.name, part.name, summary(part.of(results), part.of(before)))
		}
		if way.mode != "vector" {
			if before != nil {
				difference, _ := gainOver(results, before)
				gain += difference
			}
			before = results
		}
	}
	return gain, nil
}

func summary(results, before []result) string {
	var ndcg, recall float64
	for _, r := range results {
		ndcg += r.ndcg / float64(len(results))
		recall += r.recall / float64(len(results))
	}
	line := fmt.Sprintf("nDCG@%d %.4f, recall@%d %.4f", depth, ndcg, depth, recall)
	if len(before) > 0 {
		gain, margin := gainOver(results, before)
		line += fmt.Sprintf(", gain %+.4f ± %.4f", gain, margin)
	}
	return line
}

// gainOver returns the mean difference in nDCG of the same queries, and half of its 95% confidence interval.
func gainOver(results, before []result) (gain, margin float64) {
	differences := make([]float64, len(results))
	for i := range results {
		differences[i] = results[i].ndcg - before[i].ndcg
	}
	gain, deviation := stat.MeanStdDev(differences, nil)
	return gain, 1.96 * deviation / math.Sqrt(float64(len(results)))
}

// importDocuments imports the documents, and returns their ids by file name.
// The names hold no word, so that they cannot help the search.
func (b *broker) importDocuments(ctx context.Context, documents []record) (map[string]string, error) {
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
	printed, err := b.command(ctx, "recall", "import", dir)
	if err == nil && !bytes.Contains(printed, []byte(" 0 left out")) {
		fmt.Fprintf(os.Stderr, "%s", printed)
	}
	return ids, err
}

func (b *broker) search(ctx context.Context, text, mode string, ids map[string]string) (ranking []string, err error) {
	type answer struct {
		Note    string
		Results []struct{ Path string }
	}
	found, err := callUntilWhole(ctx, b, "recall_search",
		map[string]any{"query": text, "max_results": depth, "mode": mode},
		func(a answer) string { return a.Note })
	for _, hit := range found.Results {
		ranking = append(ranking, ids[filepath.Base(hit.Path)])
	}
	return ranking, err
}
