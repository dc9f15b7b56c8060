package load

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/scripts/internal/origin"
)

const (
	// revision is one that every stack speaks.
	revision    = "2025-06-18"
	callTimeout = 30 * time.Second
)

// Caller makes MCP requests, one at a time, on its own connection.
type Caller struct {
	conn *conn
	node string
	// head is the request's header up to the value of Content-Length.
	head string
	ids  *atomic.Int64

	message, request, want []byte
	reply                  bytes.Buffer
	received               int
}

// Received counts the bytes of all replies so far.
func (c *Caller) Received() int { return c.received }

// Callers share one MCP session.
type Callers []*Caller

// Connect opens count connections and makes the MCP handshake on the first. They close when ctx ends.
func (t Target) Connect(ctx context.Context, count int) (Callers, error) {
	var callers Callers
	ids := new(atomic.Int64)
	for range count {
		conn, err := t.connect(ctx)
		if err != nil {
			return nil, err
		}
		callers = append(callers, &Caller{conn: conn, node: t.Node, head: t.postHead(""), ids: ids})
	}
	if err := callers.handshake(t); err != nil {
		return nil, fmt.Errorf("MCP handshake: %w", err)
	}
	return callers, nil
}

func (t Target) postHead(fields string) string {
	return "POST /mcp HTTP/1.1\r\nHost: " + t.Address + "\r\nAuthorization: Bearer " + t.Token +
		"\r\nContent-Type: application/json\r\nAccept: application/json, text/event-stream\r\n" + fields +
		"Content-Length: "
}

func (callers Callers) handshake(t Target) error {
	first := callers[0]
	params := `{"protocolVersion":"` + revision + `","capabilities":{},"clientInfo":{"name":"bench","version":"1"}}`
	if err := first.call("initialize", params, `"protocolVersion":"`+revision+`"`); err != nil {
		return err
	}
	fields := "Mcp-Protocol-Version: " + revision + "\r\n"
	if first.conn.session != "" {
		fields += "Mcp-Session-Id: " + first.conn.session + "\r\n"
	}
	for _, c := range callers {
		c.head = t.postHead(fields)
	}
	return first.post([]byte(`{"jsonrpc":"2.0","method":"notifications/initialized"}`), nil)
}

// post sends message, and fails unless the reply holds wanted.
func (c *Caller) post(message, want []byte) error {
	c.request = strconv.AppendInt(append(c.request[:0], c.head...), int64(len(message)), 10)
	c.request = append(append(c.request, "\r\n\r\n"...), message...)
	c.reply.Reset()
	if err := c.conn.exchange(c.request, callTimeout, &c.reply); err != nil {
		return err
	}
	c.received += c.reply.Len()
	if !bytes.Contains(c.reply.Bytes(), want) {
		return fmt.Errorf("the reply lacks %s: %.400s", want, c.reply.Bytes())
	}
	return nil
}

func (c *Caller) call(method, params, want string) error {
	c.message = fmt.Appendf(c.message[:0],
		`{"jsonrpc":"2.0","id":%d,"method":%q,"params":%s}`, c.ids.Add(1), method, params)
	return c.post(c.message, []byte(want))
}

// Echo calls the echo tool with a text of this call's own, and checks that it comes back.
func (c *Caller) Echo() error {
	id := c.ids.Add(1)
	c.want = fmt.Appendf(c.want[:0], `"text":"call %d of the benchmark"`, id)
	c.message = fmt.Appendf(c.message[:0],
		`{"jsonrpc":"2.0","id":%d,"method":"tools/call","params":{"name":"`+origin.Tool+
			`","arguments":{"node_id":"%s",%s}}}`, id, c.node, c.want)
	return c.post(c.message, c.want)
}

// Sample asks the echo tool for a sample, and checks every byte of its text.
func (c *Caller) Sample(sample origin.Sample) error {
	err := c.call("tools/call", fmt.Sprintf(
		`{"name":%q,"arguments":{"node_id":%q,"text":"","sample":{"bytes":%d,"random":%t}}}`,
		origin.Tool, c.node, sample.Bytes, sample.Random), origin.TextMember)
	if err != nil {
		return err
	}
	// A search for the whole text would take longer than the call.
	if _, text, _ := bytes.Cut(c.reply.Bytes(), []byte(origin.TextMember)); !bytes.HasPrefix(text, sample.Text()) {
		return fmt.Errorf("the reply is not the sample: %.400s", c.reply.Bytes())
	}
	return nil
}

// ListTools lists the tools, and checks that echo is among them.
func (c *Caller) ListTools() error {
	return c.call("tools/list", "{}", `"name":"`+origin.Tool+`"`)
}

// ListAnyTools is ListTools for a list that may be cut before echo.
func (c *Caller) ListAnyTools() error { return c.call("tools/list", "{}", `"inputSchema":`) }

// FindTools asks fleet_tools, and checks that something is found.
func (c *Caller) FindTools(request string) error {
	return c.call("tools/call", fmt.Sprintf(`{"name":"fleet_tools","arguments":{"query":%q}}`, request),
		`inputSchema`)
}

// Ping asks what the broker answers by itself.
func (c *Caller) Ping() error { return c.call("ping", "{}", `"result":{}`) }

// Hello calls the example plugin's tool.
func (c *Caller) Hello() error {
	return c.call("tools/call", `{"name":"hello","arguments":{"name":"Ada"}}`, `"greeting":"Hello, Ada!"`)
}

// Search asks Recall a question of plain words, and checks that something is found.
func (c *Caller) Search(question string) error {
	return c.call("tools/call", fmt.Sprintf(`{"name":"recall_search","arguments":{"query":%q}}`, question),
		`"matched_terms":[`)
}

// SearchIn is Search in one mode, and checks that the search did not fall back to another.
func (c *Caller) SearchIn(mode, question string) error {
	return c.call("tools/call",
		fmt.Sprintf(`{"name":"recall_search","arguments":{"query":%q,"mode":%q}}`, question, mode),
		fmt.Sprintf(`"search_mode":%q`, mode))
}

// Timings are the durations of calls.
type Timings []time.Duration

// Percentile returns the duration that p percent of the calls kept to.
func (t Timings) Percentile(p float64) time.Duration {
	slices.Sort(t)
	return t[max(int(math.Ceil(p/100*float64(len(t))))-1, 0)]
}

// MedianTime runs work count times in a row, and returns its median duration.
func MedianTime(count int, work func() error) (time.Duration, error) {
	timings := make(Timings, count)
	for i := range timings {
		start := time.Now()
		if err := work(); err != nil {
			return 0, err
		}
		timings[i] = time.Since(start)
	}
	return timings.Percentile(50), nil
}

// each runs work for all callers at once, and gathers their timings.
func (callers Callers) each(work func(index int, c *Caller) (Timings, error)) (Timings, error) {
	timings := make([]Timings, len(callers))
	failures := make([]error, len(callers))
	var running sync.WaitGroup
	for i, c := range callers {
		running.Go(func() { timings[i], failures[i] = work(i, c) })
	}
	running.Wait()
	return slices.Concat(timings...), cmp.Or(failures...)
}

// Saturate has every caller repeat call without a pause for the given time, and at least once.
func (callers Callers) Saturate(window time.Duration, call func(*Caller) error) (Timings, error) {
	end := time.Now().Add(window)
	return callers.each(func(_ int, c *Caller) (timings Timings, err error) {
		for start := time.Now(); err == nil && (start.Before(end) || timings == nil); {
			err = call(c)
			now := time.Now()
			timings = append(timings, now.Sub(start))
			start = now
		}
		return timings, err
	})
}

// Pace starts an echo call at every interval, however slow the earlier ones
// are. A caller that waited for each reply would sample a stall only once.
func (callers Callers) Pace(ctx context.Context, window, interval time.Duration) (Timings, error) {
	start := time.Now()
	return callers.each(func(index int, c *Caller) (timings Timings, err error) {
		turn := time.Duration(len(callers)) * interval
		for offset := time.Duration(index) * interval; err == nil && offset < window; offset += turn {
			due := start.Add(offset)
			// Waiting behind an earlier call counts; the lateness of our own timer does not.
			if wait := time.Until(due); wait > 0 {
				if !clock.Sleep(ctx, wait) {
					return nil, ctx.Err()
				}
				due = time.Now()
			}
			err = c.Echo()
			timings = append(timings, time.Since(due))
		}
		return timings, err
	})
}

const downloadTimeout = 3 * time.Minute

// File is a download, and what it must hold.
type File struct {
	Target  Target
	Path    string
	Content []byte

	received atomic.Int64
}

// Received counts the checked bytes of all downloads so far.
func (f *File) Received() int64 { return f.received.Load() }

// Fetch downloads the whole file again and again until window has passed, and at least once.
func (f *File) Fetch(ctx context.Context, window time.Duration) error {
	c, err := f.Target.connect(ctx)
	if err != nil {
		return err
	}
	defer c.Close()
	request := []byte("GET " + f.Path + " HTTP/1.1\r\nHost: " + f.Target.Address + "\r\n\r\n")
	for end := time.Now().Add(window); ; {
		if err := c.exchange(request, downloadTimeout, checker{f}); err != nil || time.Now().After(end) {
			return err
		}
	}
}

// During keeps count downloads going while work runs, and then cuts them off.
func (f *File) During(ctx context.Context, count int, work func() error) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	failures := make([]error, count)
	var running sync.WaitGroup
	for i := range count {
		running.Go(func() {
			if err := f.Fetch(ctx, downloadTimeout); ctx.Err() == nil {
				failures[i] = err
			}
		})
	}
	err := work()
	stop()
	running.Wait()
	return errors.Join(err, cmp.Or(failures...))
}

// checker compares a body with the file as it arrives. That costs no more than
// a checksum, and also covers a download that is cut off.
type checker struct{ *File }

func (c checker) ReadFrom(body io.Reader) (int64, error) {
	block := make([]byte, 64<<10)
	for offset := 0; ; {
		n, err := body.Read(block)
		if !bytes.HasPrefix(c.Content[offset:], block[:n]) {
			return int64(offset), fmt.Errorf("the download has wrong bytes after offset %d", offset)
		}
		offset += n
		c.received.Add(int64(n))
		if errors.Is(err, io.EOF) && offset == len(c.Content) {
			return int64(offset), nil
		} else if err != nil {
			return int64(offset), fmt.Errorf("the download ended after %d of %d bytes: %w", offset, len(c.Content), err)
		}
	}
}
