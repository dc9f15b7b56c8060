package library

import (
	"path"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"

	"github.com/nexusd/nexusd/sdk"
)

// The paths that have a meaning.
const (
	Profile = "profile.md"
	Root    = "recall"
	Docs    = "recall/docs"
	Inbox   = "recall/docs/inbox"
	Cards   = "recall/managed/cards"

	// lifecycle is where NexusDock keeps Evolution records, which are no documents.
	lifecycle    = "recall/managed/lifecycle"
	privateNotes = "private-notes"

	maxPath = 400
	maxName = 255
)

// Within reports whether path is folder, or lies below it. Everything lies below "".
func Within(path, folder string) bool {
	rest, ok := strings.CutPrefix(path, folder)
	return ok && (folder == "" || rest == "" || rest[0] == '/')
}

// IsDocument reports whether a name has the extension of a document.
func IsDocument(name string) bool {
	return slices.Contains([]string{".md", ".markdown", ".txt"}, strings.ToLower(path.Ext(name)))
}

// NamesPrivateNotes reports whether a folder's name is that of NexusDock's private notes, or of a copy of them.
func NamesPrivateNotes(name string) bool {
	return strings.Contains(strings.NewReplacer("_", "-", " ", "-").Replace(strings.ToLower(name)), privateNotes)
}

func badPath(path, why string) error {
	return sdk.Errorf("INVALID_PATH", "The path %.200q %s.", path, why)
}

// CleanPath returns the one spelling of a document's or a folder's path.
func CleanPath(typed string) (string, error) {
	// macOS writes é as two code points.
	clean := strings.TrimSuffix(strings.TrimPrefix(norm.NFC.String(strings.TrimSpace(typed)), "./"), "/")
	segments := strings.Split(clean, "/")
	switch {
	case len(clean) > maxPath || slices.ContainsFunc(segments, func(s string) bool { return len(s) > maxName }):
		return "", badPath(typed, "is longer than 400 bytes, or has a name longer than 255")
	case !utf8.ValidString(clean) || strings.ContainsFunc(clean, func(r rune) bool {
		return unicode.IsControl(r) || r == '\\'
	}):
		return "", badPath(typed, "has a backslash, a control character or bytes that are not UTF-8; part folders by /")
	case Within(strings.ToLower(clean), privateNotes):
		return "", badPath(typed, "is that of a private note; use private_note_manage")
	case clean != Profile && !Within(clean, Root):
		return "", badPath(typed, "must be profile.md, or start with recall/, as in recall/docs/inbox/idea.md")
	case slices.ContainsFunc(segments, func(s string) bool { return s == "" || s[0] == '.' }):
		return "", badPath(typed, "has a part that is empty or starts with a dot")
	case slices.ContainsFunc(segments[:len(segments)-1], IsDocument):
		return "", badPath(typed, "has a folder with the extension of a document")
	case Within(clean, lifecycle):
		return "", badPath(typed, "is reserved")
	}
	return clean, nil
}

// DocumentPath is CleanPath, for a document.
func DocumentPath(typed string) (string, error) {
	clean, err := CleanPath(typed)
	if err == nil && !IsDocument(clean) {
		return "", badPath(typed, "must end in .md, .markdown or .txt")
	}
	return clean, err
}

// Prefix is CleanPath, and "" for everything.
func Prefix(typed string) (string, error) {
	if slices.Contains([]string{"", ".", "./", "/"}, strings.TrimSpace(typed)) {
		return "", nil
	}
	return CleanPath(typed)
}
