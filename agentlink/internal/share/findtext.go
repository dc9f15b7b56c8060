package share

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"strings"
	"unicode"
	"unicode/utf8"

	textunicode "golang.org/x/text/encoding/unicode"
)

const (
	// pieceSize is how much of a line is searched at once, and how much text between two looks at the clock.
	pieceSize = 64 << 10
	// sniffSize is how far into a file a zero byte marks it as binary.
	sniffSize = 8 << 10
	// contextSize is about how many bytes of a long line are shown on each side of a match.
	contextSize = 120
	// maxUTF16 bounds the work before a page's first look at the clock, since UTF-16 is decoded from its start.
	maxUTF16 = 256 << 20
)

var errBinary = errors.New("it is not text")

// textPosition is a place in a file's text, which is UTF-8 and lacks the byte order mark.
type textPosition struct {
	Offset int64 `json:"o,omitempty"`
	// Lines counts the lines that have ended.
	Lines int64 `json:"l,omitempty"`
	// Reported says that Offset is within a line that has matched already.
	Reported bool `json:"m,omitempty"`
}

// textSearch finds lines that hold a text, in constant memory.
type textSearch struct {
	needle         []byte
	fold           bool
	reader         *bufio.Reader
	window, folded []byte
}

func newTextSearch(needle string) *textSearch {
	return &textSearch{needle: []byte(needle), fold: !hasCapital(needle), reader: bufio.NewReaderSize(nil, pieceSize)}
}

// openText returns a file's text from an offset on.
func openText(file io.ReaderAt, size, offset int64) (io.Reader, error) {
	head := make([]byte, min(size, sniffSize))
	if _, err := io.ReadFull(io.NewSectionReader(file, 0, size), head); err != nil {
		return nil, err
	}
	switch {
	case bytes.HasPrefix(head, []byte("\xff\xfe\x00\x00")): // UTF-32
	case bytes.HasPrefix(head, []byte("\xff\xfe")) || bytes.HasPrefix(head, []byte("\xfe\xff")):
		if size > maxUTF16 {
			return nil, errBinary
		}
		decoder := textunicode.UTF16(textunicode.LittleEndian, textunicode.ExpectBOM).NewDecoder()
		text := decoder.Reader(io.NewSectionReader(file, 0, size))
		_, err := io.CopyN(io.Discard, text, offset)
		return text, err
	case bytes.IndexByte(head, 0) < 0:
		offset = min(offset, size) + int64(len(head)-len(bytes.TrimPrefix(head, []byte("\ufeff"))))
		return io.NewSectionReader(file, offset, max(size-offset, 0)), nil
	}
	return nil, errBinary
}

// scan calls found once for each line that matches, and pause now and then. Each gets the position from which a later
// scan would go on, and ends this one by returning an error.
func (t *textSearch) scan(
	file io.ReaderAt, size int64, at textPosition, pause func(textPosition) error,
	found func(textPosition, string) error,
) error {
	text, err := openText(file, size, at.Offset)
	if err != nil {
		return err
	}
	t.reader.Reset(text)
	t.window = t.window[:0]
	// at is where the window starts. It holds a line, or a piece of a long one after the end of the piece before.
	for nextPause := at.Offset + pieceSize; ; {
		piece, err := t.reader.ReadSlice('\n')
		lineGoesOn := errors.Is(err, bufio.ErrBufferFull)
		if err != nil && !lineGoesOn && !errors.Is(err, io.EOF) {
			return err
		}
		t.window = append(t.window, piece...)
		if start := t.index(); start >= 0 && !at.Reported {
			if err := found(at, excerpt(t.window, start, start+len(t.needle), lineGoesOn)); err != nil {
				return err
			}
			at.Reported = true
		}
		if errors.Is(err, io.EOF) {
			return nil
		}
		done := len(t.window)
		if lineGoesOn {
			done -= len(t.needle) + 2*contextSize
		} else {
			at.Lines++
			at.Reported = false
		}
		at.Offset += int64(done)
		t.window = t.window[:copy(t.window, t.window[done:])]
		if at.Offset >= nextPause {
			nextPause = at.Offset + pieceSize
			if err := pause(at); err != nil {
				return err
			}
		}
	}
}

func (t *textSearch) index() int {
	if !t.fold {
		return bytes.Index(t.window, t.needle)
	}
	t.folded = append(t.folded[:0], t.window...)
	lowerInPlace(t.folded)
	return bytes.Index(t.folded, t.needle)
}

// lowerInPlace leaves the few letters whose lower case has another length, so that every offset stays true.
func lowerInPlace(text []byte) {
	for i := 0; i < len(text); i++ {
		switch c := text[i]; {
		case 'A' <= c && c <= 'Z':
			text[i] += 'a' - 'A'
		case c >= utf8.RuneSelf:
			r, size := utf8.DecodeRune(text[i:])
			if lower := unicode.ToLower(r); lower != r && utf8.RuneLen(lower) == size {
				utf8.EncodeRune(text[i:], lower)
			}
			i += size - 1
		}
	}
}

// excerpt returns a line without its ending, or of a long one what surrounds the match.
func excerpt(line []byte, start, end int, lineGoesOn bool) string {
	line = bytes.TrimRight(line, "\r\n")
	if len(line) <= end-start+2*contextSize && !lineGoesOn {
		return strings.ToValidUTF8(string(line), "\ufffd")
	}
	start, end = max(start-contextSize, 0), min(end+contextSize, len(line))
	text := strings.ToValidUTF8(string(line[start:end]), "") // a character may be cut at each end
	if start > 0 {
		text = "…" + text
	}
	if end < len(line) || lineGoesOn {
		text += "…"
	}
	return text
}
