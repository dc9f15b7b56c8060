package pluginhost

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/internal/mcp"
)

// MaxLogLines is how many lines of each plugin are kept.
const MaxLogLines = 1000

// LogLine is a line that a plugin has printed, or the broker's note of its start or failure.
type LogLine struct {
	Time time.Time `json:"time"`
	// Level is debug, info, warn or error.
	Level string `json:"level"`
	Text  string `json:"text"`
	// Fields has the other members of a line of JSON.
	Fields mcp.Raw `json:"fields,omitempty"`
	// FromBroker is set if the plugin did not print this.
	FromBroker bool `json:"from_broker,omitempty"`
	// GuardsOf is set if the line is from the process that runs the plugin's guards on this member of a cluster.
	GuardsOf cluster.ID `json:"guards_of,omitzero"`
}

// Message is the line without its time and level.
func (l LogLine) Message() string {
	switch {
	case l.GuardsOf != 0:
		prefix := fmt.Sprintf("[guards of broker %v] ", l.GuardsOf)
		l.GuardsOf = 0
		return prefix + l.Message()
	case l.FromBroker:
		return "[broker] " + l.Text
	case l.Fields != nil:
		return l.Text + " " + string(l.Fields)
	}
	return l.Text
}

// LogPage is part of a plugin's log, oldest first.
type LogPage struct {
	Lines []LogLine `json:"lines"`
	// Cursor asks for the lines after these.
	Cursor int64 `json:"cursor"`
	// Skipped counts the lines between the cursor that was given and the first of these.
	Skipped int64 `json:"skipped"`
	// Broker is the member of a cluster that runs the plugin. The log begins anew when another takes over.
	Broker cluster.ID `json:"broker,omitzero"`
}

// history is a plugin's latest output, through all its processes. Lines are parsed only when they are read.
type history struct {
	mu    sync.Mutex
	lines []LogLine
	total int64
}

func (h *history) add(text string) { h.append(LogLine{Text: text}) }

func (h *history) note(level zerolog.Level, format string, args ...any) {
	text := fmt.Sprintf("%.1000s", fmt.Sprintf(format, args...))
	h.append(LogLine{Level: level.String(), Text: text, FromBroker: true})
}

func (h *history) append(line LogLine) {
	h.mu.Lock()
	defer h.mu.Unlock()
	line.Time = cmp.Or(line.Time, time.Now().UTC())
	h.lines = append(h.lines[max(len(h.lines)-MaxLogLines+1, 0):], line)
	h.total++
}

// unparsed returns up to limit of the newest lines that come after a cursor.
func (h *history) unparsed(after int64, limit int) LogPage {
	h.mu.Lock()
	defer h.mu.Unlock()
	if after > h.total { // it is from before a restart of the broker, or the plugin's removal
		after = 0
	}
	count := min(int64(min(limit, len(h.lines))), h.total-after)
	return LogPage{Lines: orEmpty(h.lines[len(h.lines)-int(count):]), Cursor: h.total, Skipped: h.total - after - count}
}

func (h *history) latest(after int64, limit int) LogPage {
	page := h.unparsed(after, limit)
	for i, line := range page.Lines {
		if !line.FromBroker {
			level, text, fields := parseLine(line.Text)
			page.Lines[i] = LogLine{line.Time, level.String(), text, fields, false, line.GuardsOf}
		}
	}
	return page
}

// Log returns up to limit of a plugin's newest lines that come after a cursor. The cursor zero is before all lines.
func (h *Host) Log(name string, after int64, limit int) (LogPage, error) {
	return give[LogPage](context.Background(), h, "log", order{Name: name, After: after, Limit: limit})
}

func (h *Host) log(_ context.Context, o order) (any, error) {
	p, err := h.find(o.Name)
	if err != nil {
		return nil, err
	}
	page := p.history.latest(o.After, o.Limit)
	page.Broker = h.opts.Cluster.Self()
	return page, nil
}
