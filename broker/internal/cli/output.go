package cli

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/mattn/go-isatty"
	"github.com/schollz/progressbar/v3"

	"github.com/nexusd/nexusd/internal/cliutil"
)

// Table prints aligned columns. An empty cell shows as a dash.
func (c *Context) Table(rows [][]string) { new(columns).print(c, rows) }

// PrintList prints a Table with a row for each item, or ifEmpty if there is none.
func PrintList[T any](c *Context, items []T, ifEmpty string, header []string, row func(T) []string) {
	if len(items) == 0 {
		c.Println(ifEmpty)
		return
	}
	c.Table(Rows(items, header, row))
}

// Rows returns the header, unless it is nil, and a row for each item.
func Rows[T any](items []T, header []string, row func(T) []string) (rows [][]string) {
	if header != nil {
		rows = append(rows, header)
	}
	for _, item := range items {
		rows = append(rows, row(item))
	}
	return rows
}

// columns are the widths of a table that is printed in parts. They only grow.
type columns []int

func (c *columns) print(w io.Writer, rows [][]string) {
	for _, row := range rows {
		for i, cell := range row {
			row[i] = cmp.Or(cliutil.OneLine(cell), "-")
			if i == len(*c) {
				*c = append(*c, 0)
			}
			(*c)[i] = max((*c)[i], utf8.RuneCountInString(row[i]))
		}
	}
	for _, row := range rows {
		var line string
		for i, cell := range row {
			line += fmt.Sprintf("%-*s  ", (*c)[i], cell)
		}
		fmt.Fprintln(w, strings.TrimSpace(line))
	}
}

// LocalTime formats a time for the user's zone.
func LocalTime(at time.Time) string { return at.Local().Format(time.DateTime) }

// Positive formats a number for a Table, in which zero is an empty cell.
func Positive(n int) string {
	if n <= 0 {
		return ""
	}
	return strconv.Itoa(n)
}

// Progress is a bar on standard error, if that is a terminal.
type Progress struct {
	Label string
	bar   *progressbar.ProgressBar
}

// Show draws the bar.
func (p *Progress) Show(done, total int) {
	// A bar that was once full draws no more, and the total may still grow.
	if done >= total || !isatty.IsTerminal(os.Stderr.Fd()) {
		return
	}
	if p.bar == nil {
		p.bar = progressbar.NewOptions(total, progressbar.OptionSetWriter(os.Stderr), progressbar.OptionShowCount(),
			progressbar.OptionSetDescription(p.Label), progressbar.OptionThrottle(50*time.Millisecond))
	}
	p.bar.ChangeMax(total)
	_ = p.bar.Set(done) // it is only for show
}

// Clear erases the bar.
func (p *Progress) Clear() {
	if p.bar != nil {
		_ = p.bar.Clear()
	}
}
