package markdown

import (
	"bytes"
	"iter"
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"

	utf "golang.org/x/text/encoding/unicode"
)

// Link is a link outside code.
type Link struct {
	// Target is a URL, or the name in a [[wiki link]].
	Target string
	Wiki   bool
	// Line counts from 1, and Start is the byte of Target. Both count from the start of the front matter.
	Line, Start int
}

var (
	// The groups are the name of [[name#heading|label]], and the target of [label](target) or of "[label]: target".
	link = regexp.MustCompile(`\[\[([^\s\[\]|#^\\][^\[\]|#^\\]*)[^\[\]]*\]\]\(?|` +
		`\]\( *(<[^<>]*>|(?:[^\s()]|\([^\s()]*\))+)|^ {0,3}\[[^^\]][^\]]*\]: *(<[^<>]*>|\S+)`)
	// A tag has more than digits, and may be nested, as #home/garden is.
	tag      = regexp.MustCompile(`^[\pN_/-]*[\pL\p{So}][\pL\pM\pN\p{So}_/-]*`)
	listItem = regexp.MustCompile(`^\s*(?:[-*+]|\d+[.)])\s`)
	hidden   = regexp.MustCompile("\\\\[\\[`]|```.+?```|``.+?``|`[^`]+`|<!--.*?-->")
)

// prose yields the lines outside fenced and indented code.
func prose(text string) iter.Seq[line] {
	return func(yield func(line) bool) {
		inParagraph, inList := false, false
		for l := range linesOutsideCode(text) {
			indented := strings.HasPrefix(l.text, "    ") || l.text[0] == '\t'
			switch {
			case strings.TrimSpace(l.text) == "":
				inParagraph = false
				continue
			case indented && !inParagraph && !inList:
				continue
			case l.text[0] != '\t' && !strings.HasPrefix(l.text, "  "):
				inList = inList && inParagraph || strings.ContainsAny(l.text[:1], " -*+0123456789") &&
					listItem.MatchString(l.text)
			}
			inParagraph = true
			if !yield(l) {
				return
			}
		}
	}
}

// visible is the line with spaces in place of its code, comments and escaped brackets.
func (l line) visible() string {
	if !strings.ContainsAny(l.text, "`<\\") {
		return l.text
	}
	return hidden.ReplaceAllStringFunc(l.text, func(code string) string { return strings.Repeat(" ", len(code)) })
}

// links finds those of a line, which so many lines and bytes come before that it does not count itself.
func (l line) links(linesBefore, bytesBefore int) (links []Link) {
	if !strings.Contains(l.text, "]") {
		return nil
	}
	text := l.visible()
	for at := 0; ; {
		// The search starts near a bracket, since a regular expression is slow over plain words.
		bracket := strings.IndexAny(text[at:], "[]")
		if bracket < 0 {
			return links
		}
		at += max(bracket-4, 0)
		match := link.FindStringSubmatchIndex(text[at:])
		if match == nil {
			return links
		}
		wiki := match[2] >= 0
		start, end := at+max(match[2], match[4], match[6]), at+max(match[3], match[5], match[7])
		isDefinition, atLineStart := match[6] >= 0, at == 0
		at += match[1]
		switch {
		case wiki && text[at-1] == '(': // [[1]](target) is an ordinary link
			at -= 2
			continue
		case isDefinition && !atLineStart:
			at = start
			continue
		case !wiki && text[start] == '<' && text[end-1] == '>':
			start, end = start+1, end-1
		}
		target := strings.TrimRight(l.text[start:end], " ")
		links = append(links, Link{target, wiki, linesBefore + l.number, bytesBefore + l.end - len(text) + start})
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
	for l := range prose(d.Rest) {
		links = append(links, l.links(front, len(d.Block))...)
	}
	return links
}

// Tags lists the distinct #tags of the body, without their #.
func (d Document) Tags() (tags []string) {
	seen := map[string]bool{}
	for l := range prose(d.Rest) {
		if !strings.Contains(l.text, "#") {
			continue
		}
		afterSpace, first := true, true
		for part := range strings.SplitSeq(l.visible(), "#") {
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
