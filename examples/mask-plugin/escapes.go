package main

import (
	"sort"
	"strconv"
	"strings"
)

// unescaped is a text without the escapes of JSON. Many tools put JSON in a text, where a rule would take the n of \n
// for a part of the next word, and \" for no quote.
type unescaped struct {
	text string
	// shifts has an entry for each escape, in order.
	shifts []shift
}

// shift says that from an offset on, the original text is longer by so many bytes.
type shift struct{ from, by int }

// unescape also reads escapes that were escaped again, and leaves those outside ASCII alone.
func unescape(original string) unescaped {
	var out strings.Builder
	var shifts []shift
	rest := original
	for at := strings.IndexByte(rest, '\\'); at >= 0; at = strings.IndexByte(rest, '\\') {
		after := strings.TrimLeft(rest[at:], `\`)
		char, size := escapeAt(after)
		if size == 0 {
			out.WriteString(rest[:len(rest)-len(after)])
		} else {
			out.WriteString(rest[:at])
			out.WriteByte(char)
			shifts = append(shifts, shift{out.Len(), len(original) - len(after[size:]) - out.Len()})
		}
		rest = after[size:]
	}
	if shifts == nil {
		return unescaped{text: original}
	}
	return unescaped{out.String() + rest, shifts}
}

// escapeAt reads what follows a backslash. size is zero if that is no escape.
func escapeAt(text string) (char byte, size int) {
	if len(text) >= 5 && text[0] == 'u' {
		if code, err := strconv.ParseUint(text[1:5], 16, 7); err == nil {
			return byte(code), 5
		}
	}
	if text != "" {
		if at := strings.IndexByte(`nrt"/`, text[0]); at >= 0 {
			return "\n\r\t\"/"[at], 1
		}
	}
	return 0, 0
}

// original returns the offset in the original text.
func (u unescaped) original(offset int) int {
	if n := sort.Search(len(u.shifts), func(i int) bool { return u.shifts[i].from > offset }); n > 0 {
		return offset + u.shifts[n-1].by
	}
	return offset
}
