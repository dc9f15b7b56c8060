package console

import (
	"fmt"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/nexusd/nexusd/broker/internal/service/trend"
)

// chartHeight is that of the picture's coordinates, in which each bar is 4 wide.
const chartHeight = 60

type bar struct {
	X           int
	Y, Height   float64
	Explanation string
}

type chart struct {
	Title, Tone string
	// Figure sums the chart up, Aside adds to that, and Peak is the value of the tallest bar.
	Figure, Aside, Peak string
	Width               int
	Bars                []bar
}

func (c *Console) charts(wholeDay bool) []chart {
	count, each := 60, time.Minute
	if wholeDay {
		count, each = 48, 30*time.Minute
	}
	periods, sum := c.Trend.Last(time.Now(), count, each)
	whole := func(n float64) string { return humanize.Comma(int64(n)) }
	calls := plot("Calls", periods, func(p *trend.Period) float64 { return float64(p.Calls) }, whole)
	failures := plot("Errors", periods, func(p *trend.Period) float64 { return float64(p.Errors) }, whole)
	latency := plot("Latency", periods, func(p *trend.Period) float64 { return p.Quantile(0.5) }, milliseconds)
	calls.Figure = humanize.Comma(int64(sum.Calls))
	failures.Figure = humanize.Comma(int64(sum.Errors))
	failures.Tone = "bad"
	latency.Figure = "–"
	if sum.Calls > 0 {
		failures.Aside = fmt.Sprintf("%.1f%% of calls", 100*float64(sum.Errors)/float64(sum.Calls))
		latency.Figure = milliseconds(sum.Quantile(0.5))
		latency.Aside = "median; 95% within " + milliseconds(sum.Quantile(0.95))
	}
	return []chart{calls, failures, latency}
}

func plot(title string, periods []trend.Period, measure func(*trend.Period) float64, write func(float64) string) chart {
	plotted := chart{Title: title, Width: 4 * len(periods)}
	var peak float64
	for i := range periods {
		peak = max(peak, measure(&periods[i]))
	}
	for i := range periods {
		if value := measure(&periods[i]); value > 0 {
			height := max(chartHeight*value/peak, 1.5)
			plotted.Bars = append(plotted.Bars, bar{
				4 * i, chartHeight - height, height,
				write(value) + " from " + periods[i].Start.UTC().Format("15:04 UTC"),
			})
			plotted.Peak = write(peak)
		}
	}
	return plotted
}
