// Package words splits text into the tokens that search compares.
package words

import (
	"iter"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/blevesearch/snowballstem"
	"github.com/blevesearch/snowballstem/english"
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
	start, position := s.at, s.position
	s.identifier()
	first := s.at
	for s.joinedBy('.', '-') {
		s.identifier()
	}
	if s.at > first {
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
		s.at += size
		previous = r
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

// Stem returns what the forms of an English word have in common. Any other token is its own stem.
func Stem(word string) string {
	if strings.ContainsFunc(word, func(r rune) bool { return r < 'a' || r > 'z' }) {
		return word
	}
	if plain, ok := irregular[word]; ok {
		word = plain
	}
	env := snowballstem.NewEnv(word)
	english.Stem(env)
	return env.Current()
}

// Beginnings returns what each word that has this stem starts with. Trying those is far quicker than Stem.
func Beginnings(stem string) []string {
	// The stemmer rewrites at most the last two letters that it leaves.
	return append([]string{stem[:max(len(stem)-2, min(len(stem), 2))]}, irregularForms[stem]...)
}

var irregularForms = func() map[string][]string {
	forms := map[string][]string{}
	for form := range irregular {
		forms[Stem(form)] = append(forms[Stem(form)], form)
	}
	return forms
}()

// singular drops the s of an abbreviation's plural, such as GPUs, which the stemmer would leave.
func singular(word string) string {
	letters, plural := strings.CutSuffix(word, "s")
	if plural && len(letters) > 1 && letters[len(letters)-1] <= 'Z' &&
		strings.Trim(letters, "ABCDEFGHIJKLMNOPQRSTUVWXYZ") == "" {
		return letters
	}
	return word
}

// TrimEnding drops the commonest endings. Unlike Stem, it treats a misspelt word as it does the right one.
func TrimEnding(word []byte) []byte {
	for _, ending := range [...]string{"ing", "es", "ed", "s", "e"} {
		if rest := len(word) - len(ending); rest > 0 && string(word[rest:]) == ending {
			return word[:rest]
		}
	}
	return word
}

// irregular has the common forms that no suffix rule reaches, less those that are also other words.
var irregular = func() map[string]string {
	plain := map[string]string{}
	for forms := range strings.SplitSeq(
		`become became, begin began begun, break broke broken, bring brought, build built, buy bought, catch caught,
		child children, choose chose chosen, come came, deal dealt, die dying, lie lying, tie tying,
		draw drew drawn, drink drank, drive drove driven, eat ate eaten, fall fell fallen, feel felt, fight fought,
		find found, fly flew flown, foot feet, forget forgot forgotten, freeze froze frozen, get got gotten,
		give gave given, go goes went gone, grow grew grown, hang hung, hear heard, hide hid hidden, hold held,
		index indices, keep kept, know knew known, learn learnt, lose lost, make made, man men, mean meant,
		meet met, mouse mice, pay paid, ride rode ridden, run ran, say said, see saw seen, sell sold, send sent,
		show shown, sing sang sung, sit sat, sleep slept, speak spoke spoken, spend spent, stand stood,
		steal stole stolen, swim swam, take took taken, teach taught, tell told, think thought, throw threw thrown,
		tooth teeth, understand understood, wake woke woken, wear wore worn, win won, woman women,
		write wrote written`, ",") {
		fields := strings.Fields(forms)
		for _, form := range fields[1:] {
			plain[form] = fields[0]
		}
	}
	return plain
}()

var stopWords = func() map[string]bool {
	set := map[string]bool{}
	for word := range strings.FieldsSeq(`a an the this that these those some any each both either such
		i me my mine myself we us our ours you your yours he him his himself she her hers herself it its itself
		they them their theirs themselves
		what which who whom whose when where why how there here
		am is are was were be been being do does did doing done have has had having
		can could shall should will would might must
		don doesn didn isn aren wasn weren hasn haven hadn couldn shouldn wouldn
		and or but nor so if then than because as while not no also too very just
		of in on at to for from by with about into onto over during through between
		的 了 是 在 我 你 他 她 它 们 这 那 哪 什 么 怎 吗 呢 吧 啊 和 与 有 个 不 也 都 就 把 被 里 谁`) {
		set[word] = true
	}
	return set
}()

// IsStop reports whether a word says little of what a question is about.
func IsStop(word string) bool { return stopWords[word] }

// contraction returns the length of the 's, 'll or the like that text starts with.
func contraction(text string) int {
	quote, size := utf8.DecodeRuneInString(text)
	if quote != '\'' && quote != '’' {
		return 0
	}
	ending := text[size:min(len(text), size+3)]
	if end := strings.IndexFunc(ending, func(r rune) bool { return !inWord(r) }); end >= 0 {
		ending = ending[:end]
	}
	switch strings.ToLower(ending) {
	case "s", "t", "d", "m", "re", "ve", "ll":
		return size + len(ending)
	}
	return 0
}

// languageSuffix returns the length of what follows the letter in C++, C# or F#.
func languageSuffix(text string) int {
	for _, name := range []string{"c++", "g++", "c#", "f#"} {
		if len(text) >= len(name) && strings.EqualFold(text[:len(name)], name) {
			return len(name) - 1
		}
	}
	return 0
}
