package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

const depth = 10

// record is a line of corpus.jsonl or queries.jsonl. BEIR's files say _id.
type record struct {
	ID          string `json:"id"`
	OtherID     string `json:"_id"`
	Title, Text string
	// Keywords make a document a Workflow template.
	Keywords []string
}

type collection struct {
	name               string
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
	c.name, c.grades = filepath.Base(dir), map[string]map[string]float64{}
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
	if err == nil && len(c.judged()) == 0 {
		err = fmt.Errorf("%s has no query with a relevant document", dir)
	}
	return c, err
}

// judged returns the queries that have a relevant document.
func (c collection) judged() []record {
	return slices.DeleteFunc(slices.Clone(c.queries), func(q record) bool { return c.grades[q.ID] == nil })
}

func (c collection) isTemplates() bool {
	return slices.ContainsFunc(c.documents, func(d record) bool { return d.Keywords != nil })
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
