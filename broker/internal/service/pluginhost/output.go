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

// output is all that one process prints. It goes to its plugin's history, and to the broker's log at a bounded rate.
type output struct {
	lineRate, byteRate *rate.Limiter

	mu      sync.Mutex
	log     zerolog.Logger
	history *history // nil until the process has said which plugin it is
	last    []string
	dropped int
}

func newOutput(log zerolog.Logger) *output {
	return &output{
		log: log, lineRate: rate.NewLimiter(linesPerSecond, lineBurst),
		byteRate: rate.NewLimiter(bytesPerSecond, bytesPerSecond),
	}
}

// attach gives the output to a plugin, with the last of what came before.
func (o *output) attach(p *plugin) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.log, o.history = p.log, &p.history
	for _, line := range o.last {
		o.history.add(line)
	}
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
	if o.history != nil {
		o.history.add(line)
	}
	if !o.lineRate.Allow() {
		o.dropped++
		return
	}
	level, text, fields := parseLine(line)
	event := o.log.WithLevel(level)
	if fields != nil { // under one key, where they cannot pose as the broker's
		event = event.RawJSON("fields", fields)
	}
	if o.dropped > 0 {
		event = event.Int("lines_dropped", o.dropped)
		o.dropped = 0
	}
	event.Str("says", text).Msg("plugin output")
}

// parseLine takes apart a line of JSON as slog writes it. Any other line is all text.
func parseLine(line string) (level zerolog.Level, text string, fields mcp.Raw) {
	members := mcp.AsObject(mcp.Raw(line))
	level, err := zerolog.ParseLevel(strings.ToLower(members.Text("level")))
	if err != nil || level < zerolog.DebugLevel || level > zerolog.ErrorLevel {
		level = zerolog.InfoLevel
	}
	if text = members.Text("msg"); text == "" {
		return level, line, nil
	}
	members = slices.DeleteFunc(members, func(m mcp.Member) bool {
		return m.Name == "msg" || m.Name == "level" || m.Name == "time"
	})
	if len(members) > 0 {
		fields = mcp.OneLine(members.JSON())
	}
	return level, text, fields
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
