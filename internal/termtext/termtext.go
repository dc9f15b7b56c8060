// Package termtext prepares text for a terminal.
package termtext

import (
	"cmp"
	"fmt"
	"io"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/nexusd/nexusd/internal/lazyregexp"
)

// PlainWord matches text that needs no shell quoting. Nothing else is offered, since nodes choose their own names.
var PlainWord = lazyregexp.New(`^[\pL\pN_][\pL\pN_.:@+-]*$`)

// Printable keeps text from another machine from sending control codes to the terminal.
func Printable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) && r != '\n' && r != '\t' && r != '\r' {
			return unicode.ReplacementChar
		}
		return r
	}, text)
}

// OneLine is Printable for text that must also keep to its line, and must not reverse the rest of that line.
func OneLine(text string) string {
	text = strings.Map(func(r rune) rune {
		if unicode.Is(unicode.Bidi_Control, r) {
			return -1
		}
		return r
	}, Printable(text))
	return strings.Join(strings.Fields(text), " ")
}

// Columns are the widths of a table that is printed in parts. They only grow.
type Columns []int

// Print writes aligned rows. An empty cell shows as a dash.
func (c *Columns) Print(w io.Writer, rows [][]string) {
	for _, row := range rows {
		for i, cell := range row {
			row[i] = cmp.Or(OneLine(cell), "-")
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
