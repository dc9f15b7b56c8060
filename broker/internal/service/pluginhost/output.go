package pluginhost

import (
	"bytes"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/rs/zerolog"
	"golang.org/x/time/rate"

	"github.com/nexusd/nexusd/internal/mcp"
)

const (
	maxLine   = 4 << 10
	keptLines = 40
	// Past these rates, lines are left out of the log, and the plugin's writes slow down.
	linesPerSecond = 50
	lineBurst      = 500
	bytesPerSecond = 8 << 20
)

// output is all that one process prints. It goes to the broker's log at a bounded rate, and its last lines are kept.
type output struct {
	lineRate, byteRate *rate.Limiter

	mu      sync.Mutex
	log     zerolog.Logger
	last    []string
	dropped int
}

func newOutput(log zerolog.Logger) *output {
	return &output{
		log: log, lineRate: rate.NewLimiter(linesPerSecond, lineBurst),
		byteRate: rate.NewLimiter(bytesPerSecond, bytesPerSecond),
	}
}

// setLog serves a new plugin, whose name is not known at first.
func (o *output) setLog(log zerolog.Logger) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.log = log
}

// lastLines is nil for a process that could not be launched, and so is nil itself.
func (pr *process) lastLines() []string {
	if pr == nil {
		return nil
	}
	pr.output.mu.Lock()
	defer pr.output.mu.Unlock()
	return slices.Clone(pr.output.last)
}

func (o *output) add(line string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.last = append(o.last[max(len(o.last)-keptLines+1, 0):], line)
	if !o.lineRate.Allow() {
		o.dropped++
		return
	}
	// A line of JSON, as slog writes it, keeps its level. Its fields stay under one
	// key, where they cannot pose as the broker's.
	fields := mcp.AsObject(mcp.Raw(line))
	level, err := zerolog.ParseLevel(strings.ToLower(fields.Text("level")))
	if err != nil || level < zerolog.DebugLevel || level > zerolog.ErrorLevel {
		level = zerolog.InfoLevel
	}
	event := o.log.WithLevel(level)
	if message := fields.Text("msg"); message != "" {
		line = message
		fields = slices.DeleteFunc(fields, func(m mcp.Member) bool {
			return m.Name == "msg" || m.Name == "level" || m.Name == "time"
		})
		if len(fields) > 0 {
			event = event.RawJSON("fields", mcp.OneLine(fields.JSON()))
		}
	}
	if o.dropped > 0 {
		event = event.Int("lines_dropped", o.dropped)
		o.dropped = 0
	}
	event.Str("says", line).Msg("plugin output")
}

// lines splits one stream of an output, and cuts each line that is too long.
type lines struct {
	output *output
	filter func(line string) bool // may take a line out, or is nil
	line   []byte
}

func (l *lines) Write(p []byte) (int, error) {
	const lineCost = 256 // a flood of empty lines is work too
	cost := len(p) + lineCost*bytes.Count(p, []byte("\n"))
	time.Sleep(l.output.byteRate.ReserveN(time.Now(), min(cost, bytesPerSecond)).Delay())
	for part := range bytes.Lines(p) {
		l.line = append(l.line, part[:min(len(part), maxLine-len(l.line))]...)
		if part[len(part)-1] == '\n' {
			l.flush()
		}
	}
	return len(p), nil
}

func (l *lines) flush() {
	line := strings.ToValidUTF8(strings.TrimSpace(string(l.line)), "\ufffd")
	l.line = l.line[:0]
	if line != "" && (l.filter == nil || !l.filter(line)) {
		l.output.add(line)
	}
}
