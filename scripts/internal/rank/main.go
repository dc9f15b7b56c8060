// Rank measures Recall's ranking and Workflow's matching through a real broker's /mcp. Run it through
// scripts/rank, which puts nexusd and the model server next to it.
package main

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/nexusd/nexusd/scripts/internal/script"
)

func main() { script.Main("rank", nil, run) }

type options struct {
	endpoint, model, reranker   string
	queryPrefix, documentPrefix string
	tuning                      *regexp.Regexp
	minGain                     float64
}

func parseFlags(args []string) (o options, dirs []string, err error) {
	flags := flag.NewFlagSet("scripts/rank [FLAGS] DIR...", flag.ExitOnError)
	flags.StringVar(&o.model, "model", "",
		"the embedding model, as Hugging Face names it; without one, only words count")
	flags.StringVar(&o.reranker, "reranker", "", "the reranking model, likewise")
	flags.StringVar(&o.endpoint, "endpoint", "", "a server that has the models, in place of the script's own")
	flags.StringVar(&o.queryPrefix, "query-prefix", "", "the setting query_prefix")
	flags.StringVar(&o.documentPrefix, "document-prefix", "", "the setting document_prefix")
	flags.Float64Var(&o.minGain, "min-gain", -1, "fail if the models gain less than this over words alone")
	flags.Func("tuning",
		"a regular expression for the IDs of the queries that were tuned on, to report the others apart",
		func(pattern string) (err error) {
			o.tuning, err = regexp.Compile(pattern)
			return err
		})
	if err := flags.Parse(args); err != nil || flags.NArg() == 0 {
		return o, nil, cmp.Or(err, errors.New("usage: scripts/rank [FLAGS] DIR...\nEach DIR is a collection "+
			"(corpus.jsonl, queries.jsonl and qrels.tsv), or holds some. --help lists the flags"))
	}
	for _, dir := range flags.Args() {
		corpora, _ := filepath.Glob(filepath.Join(dir, "*", "corpus.jsonl")) // none, if the name is no pattern
		if len(corpora) == 0 {
			dirs = append(dirs, dir)
		}
		for _, corpus := range corpora {
			dirs = append(dirs, filepath.Dir(corpus))
		}
	}
	return o, dirs, nil
}

func run(ctx context.Context, args []string) error {
	o, dirs, err := parseFlags(args)
	if err != nil {
		return err
	}
	if o.endpoint == "" && o.model+o.reranker != "" {
		output, stop, err := start(ctx, "models")
		if err != nil {
			return err
		}
		defer stop()
		line, err := bufio.NewReader(output).ReadString('\n')
		if err != nil {
			return fmt.Errorf("the model server did not start: %w", err)
		}
		o.endpoint = strings.TrimSpace(line)
	}
	for _, dir := range dirs {
		if err := measure(ctx, dir, o); err != nil {
			return err
		}
	}
	return nil
}

func measure(ctx context.Context, dir string, o options) error {
	c, err := readCollection(dir)
	if err != nil {
		return err
	}
	b, stop, err := startBroker(ctx)
	if err != nil {
		return err
	}
	defer stop()
	measure := measureRecall
	if c.isTemplates() {
		measure = measureWorkflow
	}
	gain, err := measure(ctx, b, c, o)
	if err == nil && gain < o.minGain {
		err = fmt.Errorf("%s: the gain over words alone is %.4f, which is less than %v", c.name, gain, o.minGain)
	}
	return err
}

// way is a way to search. Its settings are added to those of the ways before it.
type way struct {
	name, mode string
	settings   []string
}

func (o options) embeddingSettings() []string {
	return []string{"endpoint=" + o.endpoint, "model=" + o.model, "timeout_seconds=300",
		"query_prefix=" + o.queryPrefix, "document_prefix=" + o.documentPrefix}
}

func (o options) ways() []way {
	ways := []way{{"lexical", "lexical", nil}}
	if o.model != "" {
		ways = append(ways, way{"vector", "vector", o.embeddingSettings()}, way{"hybrid", "hybrid", nil})
	}
	if o.reranker != "" {
		ways = append(ways,
			way{"reranked", "hybrid", []string{"rerank_endpoint=" + o.endpoint, "rerank_model=" + o.reranker}})
	}
	return ways
}

// part is some of the queries, by position.
type part struct {
	name    string
	queries []int
}

func (o options) parts(queries []record) []part {
	var all, tuning, heldOut []int
	for i, query := range queries {
		all = append(all, i)
		if o.tuning != nil && o.tuning.MatchString(query.ID) {
			tuning = append(tuning, i)
		} else {
			heldOut = append(heldOut, i)
		}
	}
	if tuning == nil || heldOut == nil {
		return []part{{"", all}}
	}
	return []part{{"all       ", all}, {"tuning    ", tuning}, {"held out  ", heldOut}}
}

func (p part) of(results []result) (chosen []result) {
	for _, i := range p.queries {
		if i < len(results) {
			chosen = append(chosen, results[i])
		}
	}
	return chosen
}
