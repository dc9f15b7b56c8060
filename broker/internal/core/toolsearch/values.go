package toolsearch

import (
	"path"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/nexusd/nexusd/internal/lazyregexp"
)

// properName is the thesaurus's entry for a capitalized word that is otherwise unknown.
const properName = "<name>"

const fileName = "<file>"

// valueKinds are the thesaurus's entries for values that say what a request is about. The first match counts.
var valueKinds = []struct {
	entry   string
	pattern *lazyregexp.Regexp
}{
	{"<email>", lazyregexp.New(`^[\w.+-]+@[\w-]+\.[\w.]+$`)},
	{"<url>", lazyregexp.New(`^(https?://|www\.|localhost:\d|` +
		`[\w.-]+\.(com|org|net|edu|gov|io|dev|app|ai|co|info|uk|de|fr|cn|jp)(/|$))`)},
	{"<timezone>", lazyregexp.New(`^((africa|america|asia|atlantic|australia|europe|pacific)/\w+|` +
		`(utc|gmt)[+-][\d:]+)$`)},
	{"<time>", lazyregexp.New(`^(\d\d?(:\d\d)?[ap]m|\d\d?:\d\d(:\d\d)?)$`)},
	{"<date>", lazyregexp.New(`^(\d{4}-\d\d-\d\d|\d\d?/\d\d?/\d{2,4})$`)},
	{"<glob>", lazyregexp.New(`^\S*(\*[\w.]|\w\*)`)},
	{fileName, lazyregexp.New(`^([\w~./\\:-]*\w\w|\w?)\.[a-z][a-z0-9]{1,7}$|^[\w/-]{2,}\.[ch]$`)},
	{"<path>", lazyregexp.New(`^(~|\.{0,2})/\S|^[a-z]:\\|^[\w.-]+/([\w.-]+/|$)`)},
	{"<hash>", lazyregexp.New(`^(head[~^]\d*|[a-f]+\d[0-9a-f]{2,}|\d+[a-f][0-9a-f]{3,})$`)},
	{"<dimensions>", lazyregexp.New(`^\d+([x×]\d+|px)$`)},
	{"<keys>", lazyregexp.New(`^(ctrl|control|cmd|alt|shift|meta)[+-]\w`)},
	{"<ticket>", lazyregexp.New(`^#\d+$`)},
	{"<channel>", lazyregexp.New(`^#[a-z]`)},
	{"<handle>", lazyregexp.New(`^@\w+$`)},
	{"<number>", lazyregexp.New(`^\d[\d.,]*$`)},
}

// kindOfValue returns the thesaurus's entry for a value, and its extension if it names a file. A word has no entry.
func kindOfValue(piece string) (entry, extension string) {
	if !strings.ContainsAny(piece, `0123456789./\:@#*+-~^`) {
		return "", ""
	}
	piece = strings.ToLower(piece)
	for _, kind := range valueKinds {
		if kind.pattern.MatchString(piece) {
			if kind.entry == fileName {
				extension = path.Ext(piece)[1:]
			}
			return kind.entry, extension
		}
	}
	return "", ""
}

func isCapitalized(piece string) bool {
	r, _ := utf8.DecodeRuneInString(piece)
	return unicode.IsUpper(r)
}
