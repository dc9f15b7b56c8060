//go:build linux

package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/nexusd/nexusd/internal/lazyregexp"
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
	Label  string               `json:"label"`
	Runs   map[string][]float64 `json:"runs"`
	Median map[string]float64   `json:"median"`
	Ratio  map[string]float64   `json:"ratio_to_peer,omitempty"`
	// Best is the one of the peer and its rivals that has the best figure, if any rival was measured.
	Best        string             `json:"best_peer,omitempty"`
	RatioToBest map[string]float64 `json:"ratio_to_best_peer,omitempty"`
	Goal        *goal              `json:"goal,omitempty"`
	Verdict     string             `json:"verdict,omitempty"`
}

func (s *section) add(stack string, figures []figure) {
	for _, f := range figures {
		i := slices.IndexFunc(s.Rows, func(r *row) bool { return r.Label == f.label })
		if i < 0 {
			i = len(s.Rows)
			s.Rows = append(s.Rows, &row{Label: f.label, Runs: map[string][]float64{}, Median: map[string]float64{}})
		}
		r := s.Rows[i]
		r.Runs[stack] = append(r.Runs[stack], f.value)
		r.Median[stack] = median(r.Runs[stack])
	}
}

// evaluate works out the ratios, and holds the default transport to the goals.
func (s *section) evaluate(m measure) {
	for _, r := range s.Rows {
		r.Ratio = r.ratiosTo(peerStack)
		peers := slices.DeleteFunc(append([]string{peerStack}, m.rivals...), func(name string) bool {
			return r.Runs[name] == nil
		})
		if slices.ContainsFunc(peers, isRival) {
			r.Best = r.bestOf(peers)
			r.RatioToBest = r.ratiosTo(r.Best)
		}
		g, hasGoal := m.goals[r.Label]
		if !hasGoal {
			continue
		}
		r.Goal = &g
		compared := r.Ratio
		switch {
		case s.Peer == "":
			compared = r.Median
		case g.OfBest && len(peers) <= len(m.rivals):
			continue // the best may be one that was left out
		case g.OfBest:
			compared = r.RatioToBest
		}
		if value, measured := compared[tcpStack]; measured {
			r.Verdict = g.verdict(value)
		}
	}
}

// ratiosTo divides the other stacks' figures by that of peer.
func (r *row) ratiosTo(peer string) map[string]float64 {
	ratios := map[string]float64{}
	for stack, value := range r.Median {
		if r.Median[peer] > 0 && stack != peer {
			ratios[stack] = value / r.Median[peer]
		}
	}
	return ratios
}

// rateUnit is in the label of each figure of which more is better. All others are times or costs.
var rateUnit = lazyregexp.New(`/s\b`)

func (r *row) bestOf(stacks []string) string {
	byFigure := func(a, b string) int { return cmp.Compare(r.Median[a], r.Median[b]) }
	if rateUnit.MatchString(r.Label) {
		return slices.MaxFunc(stacks, byFigure)
	}
	return slices.MinFunc(stacks, byFigure)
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

func (r *report) print(w io.Writer, asJSON bool) error {
	if asJSON {
		encoder := json.NewEncoder(w)
		encoder.SetIndent("", "  ")
		return encoder.Encode(r)
	}
	var page markdown
	page.setting(r)
	page.header("Measure", "Peer", "Nexusd tcp", "Nexusd quic", "tcp ÷ peer", "quic ÷ peer", "Best peer",
		"tcp ÷ best", "Must", "Aim", "Result, tcp")
	for _, s := range r.Measures {
		page.section(s)
	}
	if len(r.Links) > 0 {
		page.header("Emulated link", "Round trip, ms",
			"One bare TCP connection, MB/s", "Many, MB/s", "Relay's cores under many")
	}
	for _, link := range r.Links {
		page.row(link.Link, number(link.RoundTripMS), number(link.One), number(link.Many), number(link.RelayCores))
	}
	for _, failure := range r.Failures {
		fmt.Fprintf(&page, "\nFailed, and left out of the medians: %s\n", failure)
	}
	_, err := io.WriteString(w, page.String())
	return err
}

type markdown struct{ strings.Builder }

func (m *markdown) setting(r *report) {
	var versions []string
	for _, name := range slices.Sorted(maps.Keys(r.Versions)) {
		versions = append(versions, name+" "+r.Versions[name])
	}
	fmt.Fprintf(m, "- Machine: %s, %d cores, Linux %s, TCP congestion control %s, tcp_wmem %s\n",
		r.Machine.CPU, r.Machine.Cores, r.Machine.Kernel, r.Machine.Congestion, r.Machine.SendBuffer)
	fmt.Fprintf(m, "- Versions: %s\n", strings.Join(versions, ", "))
	if slices.ContainsFunc(r.Options.Stacks, isRival) {
		fmt.Fprintf(m, "- Every tunnel is encrypted: ssh with AES-128-GCM, and rathole with TLS. "+
			"rathole opens a connection for each of the proxy's; ssh has one for all. %s is nginx + ssh -C.\n",
			compressedSSH)
	}
	fmt.Fprintf(m,
		"- Medians of %d interleaved runs of %g s; the largest measures run once. "+
			"Downloads are of %d MiB, and paced calls start every %v for %g s.\n",
		r.Options.Runs, r.Options.Seconds, fileSize>>20, callInterval, 2*r.Options.Seconds)
}

func (m *markdown) header(cells ...string) {
	m.WriteString("\n")
	m.row(cells...)
	m.WriteString("|---" + strings.Repeat("|--:", len(cells)-1) + "|\n")
}

func (m *markdown) row(cells ...string) {
	m.WriteString("| " + strings.Join(cells, " | ") + " |\n")
}

func (m *markdown) section(s *section) {
	m.row(fmt.Sprintf("**%s** (`%s`; %s)", s.Title, s.Name, s.Link), s.Peer, "", "", "", "", "", "", "", "", "")
	const times = "x"
	goalUnit := times
	if s.Peer == "" {
		goalUnit = ""
	}
	for _, r := range s.Rows {
		var best, must, aim string
		if r.Best != "" {
			best = cell(r.Median, r.Best, " ("+r.Best+")")
		}
		if r.Goal != nil {
			must, aim = r.Goal.bound(r.Goal.Must, goalUnit), r.Goal.bound(r.Goal.Aim, goalUnit)
			if r.Goal.OfBest {
				must += " the best"
			}
		}
		m.row(r.Label, cell(r.Median, peerStack, ""), cell(r.Median, tcpStack, ""), cell(r.Median, quicStack, ""),
			cell(r.Ratio, tcpStack, times), cell(r.Ratio, quicStack, times), best,
			cell(r.RatioToBest, tcpStack, times), must, aim, r.Verdict)
	}
}

func (g goal) bound(value float64, unit string) string {
	switch {
	case value == 0:
		return ""
	case g.AtMost:
		return fmt.Sprintf("≤ %g%s", value, unit)
	}
	return fmt.Sprintf("≥ %g%s", value, unit)
}

func cell(byStack map[string]float64, stack, unit string) string {
	if value, measured := byStack[stack]; measured {
		return number(value) + unit
	}
	return ""
}

// number keeps about three digits, which is more than the runs agree on.
func number(value float64) string {
	decimals := 2
	switch size := math.Abs(value); {
	case size >= 100 || size == math.Trunc(size):
		decimals = 0
	case size >= 10:
		decimals = 1
	}
	return strconv.FormatFloat(value, 'f', decimals, 64)
}
