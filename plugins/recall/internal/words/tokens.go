// Package words splits text into the tokens that search compares.
package words

import (
	"iter"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"
)

// maxTokenBytes excludes encoded blobs, but not a SHA-512 in hex.
const maxTokenBytes = 128

// Kind says what a Token is.
type Kind uint8

// The kinds.
const (
	Word Kind = iota
	// Compound is an identifier such as pg_restore, getUser or 10.0.0.1. It follows
	// its parts, and has the position of the first.
	Compound
	// Character is one character of a script that does not separate words by spaces.
	Character
)

// Token is a piece of a text.
type Token struct {
	// Text has no capitals or accents. It is valid until the next token.
	Text []byte
	Kind Kind
	// Start and End are bytes of the text. Position counts tokens, and the gaps between Characters.
	Start, End, Position int
}

type scanner struct {
	text     string
	at       int
	position int
	folded   []byte
	yield    func(Token) bool
	stopped  bool
}

// Tokens yields the tokens of text, in time that grows with its length.
func Tokens(text string) iter.Seq[Token] {
	return func(yield func(Token) bool) {
		s := scanner{text: text, yield: yield, folded: make([]byte, 0, maxTokenBytes)}
		for afterCharacter := false; s.at < len(text) && !s.stopped; {
			r, size := s.peek(0)
			switch {
			case isCharacter(r):
				s.at += size
				s.emit(Character, s.at-size, s.position)
				s.position++
				afterCharacter = true
			case inWord(r):
				s.compound()
				afterCharacter = false
			default:
				s.at += size
				if afterCharacter {
					s.position++
				}
				afterCharacter = false
			}
		}
	}
}

func (s *scanner) peek(ahead int) (rune, int) {
	return utf8.DecodeRuneInString(s.text[min(s.at+ahead, len(s.text)):])
}

func isCharacter(r rune) bool {
	return r >= 0xe00 && (r >= 0x4e00 && r <= 0x9fff || r == 'ー' ||
		unicode.In(r, unicode.Han, unicode.Hiragana, unicode.Katakana, unicode.Hangul, unicode.Thai, unicode.Lao,
			unicode.Khmer, unicode.Myanmar))
}

func inWord(r rune) bool {
	if r < utf8.RuneSelf {
		return 'a' <= r|0x20 && r|0x20 <= 'z' || '0' <= r && r <= '9'
	}
	return (unicode.IsLetter(r) || unicode.IsDigit(r) ||
		unicode.IsMark(r) && !unicode.Is(unicode.Variation_Selector, r)) && !isCharacter(r)
}

// joinedBy steps over one of two joining characters, if a word follows it.
func (s *scanner) joinedBy(a, b byte) bool {
	if s.at >= len(s.text) || s.text[s.at] != a && s.text[s.at] != b {
		return false
	}
	if next, _ := s.peek(1); !inWord(next) {
		return false
	}
	s.at++
	return true
}

// compound reads identifiers that dots or hyphens join.
func (s *scanner) compound() {
	start, position, count := s.at, s.position, 1
	for s.identifier(); s.joinedBy('.', '-'); count++ {
		s.identifier()
	}
	if count > 1 {
		s.emit(Compound, start, position)
	}
	s.at += contraction(s.text[s.at:])
}

// identifier reads words that are separated by underscores or capitals.
func (s *scanner) identifier() {
	start, position := s.at, s.position
	for more := true; more; {
		more = s.word() || s.joinedBy('_', '_')
	}
	if s.position > position+1 {
		s.emit(Compound, start, position)
	}
}

// word reports whether it ended at a capital inside an identifier.
func (s *scanner) word() (more bool) {
	start := s.at
	for previous := rune(0); ; {
		for ; s.at < len(s.text) && s.text[s.at]-'a' < 26; s.at++ { // most of any English text
			previous = 'a'
		}
		r, size := s.peek(0)
		more = unicode.IsUpper(r) && inWord(r) &&
			(unicode.IsLower(previous) || unicode.IsUpper(previous) && s.startsWord(size))
		if more || !inWord(r) {
			break
		}
		s.at, previous = s.at+size, r
	}
	if s.at == start+1 {
		s.at += languageSuffix(s.text[start:])
	}
	s.emit(Word, start, s.position)
	s.position++
	return more
}

// startsWord tells the S of HTTPServer from the U of GPUs, by the two small letters after it.
func (s *scanner) startsWord(size int) bool {
	second, secondSize := s.peek(size)
	third, _ := s.peek(size + secondSize)
	return unicode.IsLower(second) && unicode.IsLower(third)
}

func (s *scanner) emit(kind Kind, start, position int) {
	if s.at-start > maxTokenBytes || s.stopped {
		return
	}
	s.folded = fold(s.folded[:0], singular(s.text[start:s.at]), kind)
	if len(s.folded) > 0 {
		s.stopped = !s.yield(Token{s.folded, kind, start, s.at, position})
	}
}

// fold also drops hyphens, so that e-mail is email.
func fold(into []byte, text string, kind Kind) []byte {
	if kind == Character {
		return append(into, text...)
	}
	for i := range len(text) {
		switch c := text[i]; {
		case c >= utf8.RuneSelf:
			return foldUnicode(into, text[i:])
		case 'A' <= c && c <= 'Z':
			into = append(into, c|0x20)
		case c != '-':
			into = append(into, c)
		}
	}
	return into
}

func foldUnicode(into []byte, text string) []byte {
	for _, r := range norm.NFKD.String(text) {
		r = unicode.ToLower(unicode.ToUpper(r))
		switch {
		case r == 'ß':
			into = append(into, "ss"...)
		case r != '-' && r != ' ' && (r < 0x300 || r > 0x36f): // those are the accents
			into = utf8.AppendRune(into, r)
		}
	}
	return into
}
