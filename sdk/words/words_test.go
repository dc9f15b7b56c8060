package words

import (
	"slices"
	"strings"
	"testing"
)

func TestEveryWordStartsWithABeginningOfItsStem(t *testing.T) {
	endings := strings.Fields("e s es ies ied y ly ed ing ingly ational ization izer bility bilities ably ibly " +
		"fulness ousli enci anci alism iveness logy ative ement")
	for root := range strings.FieldsSeq("us hop cr sk d sens poss nat gener happ news run bought went wom child i by") {
		for _, ending := range append(endings, "") {
			word := root + ending
			if !slices.ContainsFunc(Beginnings(Stem(word)), func(beginning string) bool {
				return strings.HasPrefix(word, beginning)
			}) {
				t.Errorf("%s has the stem %s, but starts with none of %q", word, Stem(word), Beginnings(Stem(word)))
			}
		}
	}
}
