package markdown

import (
	"cmp"
	"regexp"
	"strings"
)

// Link is a link outside code.
type Link struct {
	// Target is a URL, or the name in a [[wiki link]].
	Target string
	Wiki   bool
	// Line counts from 1, and from the start of the front matter.
	Line int
}

var (
	unseen = regexp.MustCompile("``[^`]+``|`[^`]+`|<!--.*?-->")
	// The groups are the name of [[name#heading|label]], and the target of [label](target) or of "[label]: target".
	link = regexp.MustCompile(
		`\[\[([^\s\[\]|#^\\][^\[\]|#^\\]*)[^\[\]]*\]\]|\]\( *(<[^<>]*>|(?:[^ ()]|\([^ ()]*\))+)|^ {0,3}\[[^^\]][^\]]*\]: *(<[^<>]*>|\S+)`)
)

// Links lists the document's links.
func (d Document) Links() (links []Link) {
	front := strings.Count(d.Block, "\n")
	for line := range prose(d.Rest) {
		if !strings.Contains(line.text, "]") {
			continue
		}
		for _, match := range link.FindAllStringSubmatch(unseen.ReplaceAllString(line.text, " "), -1) {
			target := strings.Trim(cmp.Or(match[1], match[2], match[3]), "<> \n")
			links = append(links, Link{target, match[1] != "", front + line.number})
		}
	}
	return links
}
