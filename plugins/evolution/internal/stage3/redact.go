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

const (
	label = `(?:(?:api|private|access|secret)[ _-]?key|token|password|passwd|passphrase|secret)`
	// assigned also takes Markdown's and JSON's marks around the operator.
	assigned = "[\"'*`\\\\]*" + `\s*[:=：][=>]?\**\s*`
	anyValue = `(?:"(?:\\.|[^"\\])*"|'[^']*'|\\"[^"]*"|\S+)`
)

// The order matters: "token: Bearer x" must lose x before it loses "Bearer".
var secrets = []struct {
	form        *regexp.Regexp
	replacement string
}{
	{
		regexp.MustCompile(`(?s)-----BEGIN [A-Z0-9 ]*PRIVATE KEY[A-Z ]*-----.*?(?:-----END [A-Z0-9 ]*-----|$)`),
		"[REDACTED_PRIVATE_KEY]",
	},
	{
		regexp.MustCompile(`(?i)(authorization` + assigned + `["']?(?:basic|bearer|token)\s+)[^\s"']+`),
		"${1}" + redacted,
	},
	// Prose has "bearer tokens", so here the value must look like one.
	{regexp.MustCompile(`(?i)(\bbearer\s+)(?:[\w.~+/-]*\d[\w.~+/=-]*|[\w.~+/=-]{16,})`), "${1}" + redacted},
	{regexp.MustCompile(`(?i)(cookie` + assigned + `)[^\r\n]+`), "${1}" + redacted},
	{
		regexp.MustCompile(`(?i)((?:` + label + `(?:s|_\w+)?|_(?:pass|pwd)|密码|口令|密钥|令牌|私钥)` + assigned + `|--[\w-]*` +
			label + `\s+)` + anyValue), "${1}" + redacted,
	},
	{regexp.MustCompile(`(\s(?:-u|--user)\s+["']?[^\s:]+:)\S+`), "${1}" + redacted},
	{regexp.MustCompile(`(://[^\s/:@]*:)\S+@`), "${1}" + redacted + "@"},
	{regexp.MustCompile(`\beyJ[\w-]+\.[\w-]+\.[\w-]*`), "[REDACTED_JWT]"},
	{
		regexp.MustCompile(
			`\b(?:(?:sk|gh[pousr]|github_pat|glpat|xox[baprs])[-_][\w-]{12,}|(?:nx[a-z]?_|pair_|hf_|npm_|AIza)[\w.-]{30,}|AKIA[A-Z0-9]{16}|AGE-SECRET-KEY-\w+)`), "[REDACTED_TOKEN]",
	},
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
		room -= len(text)
		if room < 0 {
			break
		}
		cleaned = append(cleaned, text)
	}
	return cleaned
}

// brief makes another party's words fit for the history.
func brief(text string) string { return cut(clean(text), maxBrief) }
