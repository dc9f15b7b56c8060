package markdown

import (
	"bytes"
	"strings"
	"unicode"
	"unicode/utf8"

	utf "golang.org/x/text/encoding/unicode"

	"github.com/nexusd/nexusd/sdk/textutil"
)

// Link is a link outside code.
type Link struct {
	// Target is a URL, or the name in a [[wiki link]].
	Target string
	Wiki   bool
	// Line counts from 1, and Start is the byte of Target. Both count from the start of the front matter.
	Line, Start int
}

// title is what may follow a link's target.
const title = `(?:\s+(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|\([^()]*\)))?`

var (
	// The group of each is the target: of [[name#heading|label]], of [label](target) and of "[label]: target".
	wikiLink   = textutil.NewRegexp(`^\[\[([^\s\[\]|#^\\][^\[\]|#^\\\n]*)[^\[\]\n]*\]\]`)
	inlineLink = textutil.NewRegexp(`^\]\(\s*(<[^<>\n]*>|(?:[^\s()]|\([^\s()]*\))+)` + title + `\s*\)`)
	definition = textutil.NewRegexp(`^[ \t>]*\[[^^\[\]][^\[\]]*\]:[ \t]*(<[^<>\n]*>|\S+)` + title + `[ \t]*(?:\n|$)`)
	// A tag has more than digits, and may be nested, as #home/garden is.
	tag = textutil.NewRegexp(`^[\pN_/-]*[\pL\p{So}][\pL\pM\pN\p{So}_/-]*`)
)

// links finds those of a paragraph, which so many lines and bytes come before that it does not count itself.
func (l line) links(linesBefore, bytesBefore int) (links []Link) {
	if !strings.Contains(l.text, "]") {
		return nil
	}
	text, at, open := l.visible(), 0, 0
	number, counted := linesBefore+l.number, 0
	// add takes the link that pattern finds just here, if it does.
	add := func(pattern *textutil.Regexp) bool {
		match := pattern.FindStringSubmatchIndex(text[at:])
		wiki := pattern == wikiLink
		if match == nil || wiki && strings.HasPrefix(text[at+match[1]:], "(") { // [[1]](target) is an ordinary link
			return false
		}
		start, end := at+match[2], at+match[3]
		if !wiki && text[start] == '<' && text[end-1] == '>' {
			start, end = start+1, end-1
		}
		number, counted, at = number+strings.Count(l.text[counted:start], "\n"), start, at+match[1]
		target := strings.TrimRight(l.text[start:end], " ")
		links = append(links, Link{target, wiki, number, bytesBefore + l.end - len(text) + start})
		return true
	}
	for defining := strings.Contains(text, "]:"); defining; { // only the start of a paragraph has definitions
		defining = add(definition)
	}
	for {
		bracket := strings.IndexAny(text[at:], "[]")
		if bracket < 0 {
			return links
		}
		switch at += bracket; {
		case strings.HasPrefix(text[at:], "[[") && add(wikiLink):
		case text[at] == '[':
			open, at = open+1, at+1
		case open > 0 && strings.HasPrefix(text[at:], "](") && add(inlineLink):
			open--
		default:
			open, at = max(open-1, 0), at+1
		}
	}
}

// Links lists the document's links in their order. In front matter, only wiki links count.
func (d Document) Links() (links []Link) {
	for l := range linesOutsideCode(d.Block) {
		for _, found := range l.links(0, 0) {
			if found.Wiki {
				links = append(links, found)
			}
		}
	}
	front := strings.Count(d.Block, "\n")
	for p := range paragraphs(d.Rest) {
		links = append(links, p.links(front, len(d.Block))...)
	}
	return links
}

// Tags lists the distinct #tags of the body, without their #.
func (d Document) Tags() (tags []string) {
	seen := map[string]bool{}
	for p := range paragraphs(d.Rest) {
		if !strings.Contains(p.text, "#") {
			continue
		}
		afterSpace, first := true, true
		for part := range strings.SplitSeq(p.visible(), "#") {
			if !first && afterSpace {
				if name := tag.FindString(part); name != "" && !seen[name] {
					seen[name] = true
					tags = append(tags, name)
				}
			}
			last, _ := utf8.DecodeLastRuneInString(part)
			afterSpace, first = unicode.IsSpace(last) || first && part == "", false
		}
	}
	return tags
}

// Retarget returns a file in which each link has the target that next gives it. All other bytes stay as they are: the
// encoding, the byte order mark and the line ends.
func Retarget(file []byte, next func(Link) string) []byte {
	raw, encode := string(file), func(text string) []byte { return []byte(text) }
	for mark, order := range map[string]utf.Endianness{"\xff\xfe": utf.LittleEndian, "\xfe\xff": utf.BigEndian} {
		if bytes.HasPrefix(file, []byte(mark)) {
			utf16 := utf.UTF16(order, utf.IgnoreBOM)
			raw, _ = utf16.NewDecoder().String(raw) // both replace what they cannot convert
			encode = func(text string) []byte {
				encoded, _ := utf16.NewEncoder().Bytes([]byte(text))
				return encoded
			}
		}
	}
	d := Split(Decode(file))
	var out strings.Builder
	// at is the byte of raw that matches the byte seen of the decoded text.
	at, seen, copied := len(raw)-len(strings.TrimPrefix(raw, "\ufeff")), 0, 0
	for _, l := range d.Links() {
		target := next(l)
		if target == l.Target {
			continue
		}
		for ; seen < l.Start; at, seen = at+1, seen+1 {
			if strings.HasPrefix(raw[at:], "\r\n") {
				at++
			}
		}
		if l.Start < len(d.Block) {
			target = quoteLike(d.Block[:l.Start], target)
		}
		out.WriteString(raw[copied:at] + target)
		copied = at + len(l.Target)
	}
	if copied == 0 {
		return file
	}
	return encode(out.String() + raw[copied:])
}

// quoteLike escapes a name for the quoted YAML text that before has just opened, if it has.
func quoteLike(before, name string) string {
	if strings.HasSuffix(strings.TrimRight(before, "[! "), "'") {
		return strings.ReplaceAll(name, "'", "''")
	}
	return name
}
