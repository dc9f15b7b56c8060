package stage3

import (
	"regexp"
	"strings"
)

const (
	redacted = "[REDACTED]"
	maxText  = 2048
	maxBrief = 300
	// maxScanned bounds the work that one huge text from a node can cause.
	maxScanned = 8 * maxText
)

// The order matters: "token: Bearer x" must lose x before it loses "Bearer".
var secrets = []struct {
	form        *regexp.Regexp
	replacement string
}{
	{regexp.MustCompile(`(?s)-----BEGIN [A-Z0-9 ]*PRIVATE KEY[A-Z ]*-----.*?(?:-----END [A-Z0-9 ]*-----|$)`), "[REDACTED_PRIVATE_KEY]"},
	{regexp.MustCompile(`(?i)(\bbearer\s+|authorization["']?\s*[:=]\s*["']?basic\s+)[^\s"']+`), "${1}" + redacted},
	{regexp.MustCompile(`(?i)(cookie["']?\s*[:=]\s*)[^\r\n]+`), "${1}" + redacted},
	{regexp.MustCompile(`(?i)((?:(?:api|private|access|secret)[ _-]?key|token|password|passwd|passphrase|secret)["']?\s*[:=：]\s*)(?:"(?:\\.|[^"\\])*"|'[^']*'|\S+)`), "${1}" + redacted},
	{regexp.MustCompile(`(://[^\s/:@]*:)[^\s/]+@`), "${1}" + redacted + "@"},
	{regexp.MustCompile(`\beyJ[\w-]+\.[\w-]+\.[\w-]*`), "[REDACTED_JWT]"},
	{regexp.MustCompile(`\b(?:(?:sk|gh[pousr]|github_pat|glpat|xox[baprs])[-_][\w-]{12,}|AKIA[A-Z0-9]{16}|AGE-SECRET-KEY-\w+)`), "[REDACTED_TOKEN]"},
}

func cut(text string, size int) string { return strings.ToValidUTF8(text[:min(len(text), size)], "") }

// clean redacts before it shortens, since half a secret may no longer look like one.
func clean(text string) string {
	text = cut(strings.TrimSpace(text), maxScanned)
	for _, secret := range secrets {
		text = secret.form.ReplaceAllString(text, secret.replacement)
	}
	return cut(text, maxText)
}

func cleanEach(texts ...*string) {
	for _, text := range texts {
		*text = clean(*text)
	}
}

// cleanList keeps positions, by which evidence is cited. It takes only as many
// texts as fit in room.
func cleanList(texts []string, most, room int) (cleaned []string) {
	for _, text := range texts[:min(len(texts), most)] {
		text = clean(text)
		if room -= len(text); room < 0 {
			break
		}
		cleaned = append(cleaned, text)
	}
	return cleaned
}

// brief makes another party's words fit for the history.
func brief(text string) string { return cut(clean(text), maxBrief) }
