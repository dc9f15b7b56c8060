package toolsearch

import (
	"path"
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"
)

// properName is the thesaurus's entry for a capitalized word that is otherwise unknown.
const properName = "<name>"

const fileName = "<file>"

// valueKinds are the thesaurus's entries for values that say what a request is about. The first match counts.
var valueKinds = []struct {
	entry   string
	pattern *regexp.Regexp
}{
	{"<email>", regexp.MustCompile(`^[\w.+-]+@[\w-]+\.[\w.]+$`)},
	{"<url>", regexp.MustCompile(`^(https?://|www\.|localhost:\d|` +
		`[\w.-]+\.(com|org|net|edu|gov|io|dev|app|ai|co|info|uk|de|fr|cn|jp)(/|$))`)},
	{"<timezone>", regexp.MustCompile(`^((africa|america|asia|atlantic|australia|europe|pacific)/\w+|` +
		`(utc|gmt)[+-][\d:]+)$`)},
	{"<time>", regexp.MustCompile(`^(\d\d?(:\d\d)?[ap]m|\d\d?:\d\d(:\d\d)?)$`)},
	{"<date>", regexp.MustCompile(`^(\d{4}-\d\d-\d\d|\d\d?/\d\d?/\d{2,4})$`)},
	{"<glob>", regexp.MustCompile(`^\S*(\*[\w.]|\w\*)`)},
	{fileName, regexp.MustCompile(`^([\w~./\\:-]*\w\w|\w?)\.[a-z][a-z0-9]{1,7}$|^[\w/-]{2,}\.[ch]$`)},
	{"<path>", regexp.MustCompile(`^(~|\.{0,2})/\S|^[a-z]:\\|^[\w.-]+/([\w.-]+/|$)`)},
	{"<hash>", regexp.MustCompile(`^(head[~^]\d*|[a-f]+\d[0-9a-f]{2,}|\d+[a-f][0-9a-f]{3,})$`)},
	{"<dimensions>", regexp.MustCompile(`^\d+([x×]\d+|px)$`)},
	{"<keys>", regexp.MustCompile(`^(ctrl|control|cmd|alt|shift|meta)[+-]\w`)},
	{"<ticket>", regexp.MustCompile(`^#\d+$`)},
	{"<channel>", regexp.MustCompile(`^#[a-z]`)},
	{"<handle>", regexp.MustCompile(`^@\w+$`)},
	{"<number>", regexp.MustCompile(`^\d[\d.,]*$`)},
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
