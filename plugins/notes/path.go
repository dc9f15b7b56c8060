package notes

import (
	"cmp"
	"strings"
	"unicode"

	"golang.org/x/text/unicode/norm"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/textutil"
)

const (
	pathRoot        = "notes/"
	pathExtension   = ".md"
	defaultCategory = "services"
	// In bytes. An export must unpack on common file systems.
	maxPath    = 512
	maxSegment = 255
)

// cleanPath returns the one spelling of a path, under notes/.
func cleanPath(given string) (string, error) {
	path := norm.NFC.String(strings.TrimSpace(textutil.Normalize(given)))
	if path == "" {
		return "", sdk.Errorf(codeMissingPath, "path is required.")
	}
	path = strings.TrimPrefix(strings.TrimPrefix(path, "./"), pathRoot)
	refuse := func(rule string) (string, error) {
		return "", sdk.Errorf(codeInvalidPath, "A note's path %s. An example is notes/services/router.md.", rule)
	}
	switch {
	case strings.HasPrefix(path, "/"):
		return refuse("must be relative")
	case !hasExtension(path):
		return refuse("must end in " + pathExtension)
	case len(pathRoot+path) > maxPath:
		return refuse("may have 512 bytes at most")
	case strings.ContainsFunc(path, func(r rune) bool { return r == '\\' || unicode.IsControl(r) }):
		return refuse("may hold no backslash or control character")
	}
	segments := strings.Split(path, "/")
	for i, segment := range segments {
		switch {
		case segment == "" || segment[0] == '.':
			return refuse("may have no part that is empty or starts with a dot")
		case len(segment) > maxSegment:
			return refuse("may have no part longer than 255 bytes")
		case i < len(segments)-1 && hasExtension(segment): // it could clash with a note in an export
			return refuse("may have no folder that ends in " + pathExtension)
		}
	}
	return pathRoot + path, nil
}

func hasExtension(name string) bool { return strings.HasSuffix(strings.ToLower(name), pathExtension) }

// derivePath names a note that was given no path.
func derivePath(category, title string) (string, error) {
	name := slug(title)
	if name == "" {
		return "", sdk.Errorf(codeMissingPath, "A note needs a path, or a title with a letter or digit in it.")
	}
	return cleanPath(pathRoot + cmp.Or(slug(category), defaultCategory) + "/" + name + pathExtension)
}

func slug(text string) string {
	spaced := strings.Map(func(r rune) rune {
		switch {
		case unicode.In(r, unicode.Letter, unicode.Digit, unicode.Mark):
			return unicode.ToLower(r)
		case unicode.IsSpace(r) || strings.ContainsRune("-_/", r):
			return ' '
		}
		return -1
	}, norm.NFC.String(text))
	const maxSlug = maxPath/2 - len(pathRoot+"/"+pathExtension)
	return strings.TrimSuffix(textutil.Truncate(strings.Join(strings.Fields(spaced), "-"), maxSlug), "-")
}

// categoryOf returns the first folder, if there is one.
func categoryOf(path string) string {
	if folder, _, nested := strings.Cut(strings.TrimPrefix(path, pathRoot), "/"); nested {
		return folder
	}
	return ""
}
