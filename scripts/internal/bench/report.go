//go:build linux

package main

import (
	"slices"

	"github.com/nexusd/nexusd/scripts/internal/netem"
)

// report is all that a run found, in the shape of --json.
type report struct {
	Machine  machine           `json:"machine"`
	Versions map[string]string `json:"versions"`
	Options  options           `json:"options"`
	Measures []*section        `json:"measures"`
	Links    []netem.Capacity  `json:"links,omitempty"`
	Failures []string          `json:"failures,omitempty"`
}

// section holds the figures of one measure.
type section struct {
	Name  string `json:"name"`
	Title string `json:"title"`
	Peer  string `json:"peer,omitempty"`
	Link  string `json:"link"`
	Rows  []*row `json:"figures"`
}

// row is one figure. Its maps are by stack.
type row struct {
	Label   string               `json:"label"`
	Runs    map[string][]float64 `json:"runs"`
	Median  map[string]float64   `json:"median"`
	Ratio   map[string]float64   `json:"ratio_to_peer,omitempty"`
	Goal    *goal                `json:"goal,omitempty"`
	Verdict string               `json:"verdict,omitempty"`
}

func (s *section) add(stack string, figures []figure) {
	for _, f := range figures {
		i := slices.IndexFunc(s.Rows, func(r *row) bool { return r.Label == f.label })
		if i < 0 {
			i = len(s.Rows)
			s.Rows = append(s.Rows, &row{
				Label: f.label, Runs: map[string][]float64{}, Median: map[string]float64{}, Ratio: map[string]float64{},
			})
		}
		r := s.Rows[i]
		r.Runs[stack] = append(r.Runs[stack], f.value)
		r.Median[stack] = median(r.Runs[stack])
	}
}

// judge works out the ratios, and holds the default transport to the goals.
func (s *section) evaluate(goals map[string]goal) {
	for _, r := range s.Rows {
		for stack, value := range r.Median {
			if peer := r.Median[peerStack]; peer > 0 && stack != peerStack {
				r.Ratio[stack] = value / peer
			}
		}
		g, hasGoal := goals[r.Label]
		if !hasGoal {
			continue
		}
		r.Goal = &g
		compared := r.Ratio
		if s.Peer == "" {
			compared = r.Median
		}
		if value, measured := compared[tcpStack]; measured {
			r.Verdict = g.verdict(value)
		}
	}
}

func (g goal) verdict(value float64) string {
	meets := func(bound float64) bool { return value == bound || value < bound == g.AtMost }
	switch {
	case g.Aim != 0 && meets(g.Aim):
		return "aim met"
	case meets(g.Must):
		return "met"
	}
	return "missed"
}

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}
