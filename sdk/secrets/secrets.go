// Package secrets recognises credentials in text. Find is strict, for refusing a text. Redact is broad,
// for a text that leaves the broker, where hiding too much does no harm.
package secrets

import (
	"regexp"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/internal/lazyregexp"
)

// Redacted replaces a secret.
const Redacted = "[REDACTED]"

var pattern = lazyregexp.New

// PluginCredential matches the secret of a credential that a plugin issued, in any letter case.
var PluginCredential = regexp.MustCompile(`(?i)nxp_[a-z2-7]{40}`)

// Each format starts with a literal, which the matcher finds quickly. Its group is the random part.
var formats = []struct {
	kind    string
	pattern *lazyregexp.Regexp
}{
	{"a private key", pattern(`-----BEGIN [A-Z0-9 ]*PRIVATE KEY(?: BLOCK)?-----(?:[\s>]|\\+[rn])*` +
		`([\w+/=]{16,}|Proc-Type:|Version:|Comment:|[\w+/=]+\s+-----END)`)},
	{"a private key", pattern(`PuTTY-User-Key-File-\d: (\S+)\s+Encryption:`)},
	{"an age key", pattern(`AGE-SECRET-KEY-(?:PQ-)?1([A-Z0-9]{50,})`)},
	{"a GitHub token", pattern(`gh[pousr]_([A-Za-z0-9]{30,})`)},
	{"a GitHub token", pattern(`github_pat_(\w{40,})`)},
	{"a GitLab token", pattern(`glpat-([\w-]{20,})`)},
	{"an AWS access key", pattern(`A[KS]IA([A-Z0-9]{16})\b`)},
	{"a Google API key", pattern(`AIza([\w-]{35})`)},
	{"a Slack token", pattern(`xox[abeprs]-(\d[A-Za-z0-9-]{15,})`)},
	{"a Slack webhook", pattern(`hooks\.slack\.com/services/T\w+/B\w+/([A-Za-z0-9]{20,})`)},
	{"a Stripe key", pattern(`sk_live_([A-Za-z0-9]{20,})`)},
	{"a Stripe key", pattern(`rk_live_([A-Za-z0-9]{20,})`)},
	{"a model service's key", pattern(`sk-(?:proj|ant|svcacct|admin|or-v1)-([\w-]{0,100}[A-Za-z0-9]{14})`)},
	{"a model service's key", pattern(`sk-([A-Za-z0-9]{24,})`)},
	{"an npm token", pattern(`npm_([A-Za-z0-9]{36})`)},
	{"a PyPI token", pattern(`pypi-AgE([\w-]{50,})`)},
	{"a Hugging Face token", pattern(`hf_([A-Za-z0-9]{34,})`)},
	{"a Tailscale key", pattern(`tskey-[a-z]+-([A-Za-z0-9]{8,}-[A-Za-z0-9]{20,})`)},
	{"a signed token (JWT)", pattern(`eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.([\w-]{20,})`)},
	{"a Nexusd token", pattern(`nx[acdkmoprs]_([a-z0-9]{40,})`)},
}

// boundary matches what may come just before a credential: no letter or digit, except in an escape such as \n or %3D.
var boundary = pattern(`(^|[^A-Za-z0-9]|\\[nrt]|%[[:xdigit:]]{2})$`)

// Find looks for a credential of a well-known format. It returns the kind, such as "a GitHub token",
// and the byte offset. The kind is empty if there is none.
func Find(text string) (kind string, offset int) {
	for _, format := range formats {
		if found := matches(format.pattern, text); len(found) > 0 {
			return format.kind, found[0][0]
		}
	}
	return "", 0
}

// matches returns the indexes of each credential of one format.
func matches(format *lazyregexp.Regexp, text string) [][]int {
	return slices.DeleteFunc(format.FindAllStringSubmatchIndex(text, -1), func(at []int) bool {
		// A row of x is a placeholder, and "task-..." is not "sk-...".
		placeholder := strings.Trim(text[at[2]:at[3]], "xX_-") == ""
		return placeholder || text[at[0]] != '-' && !boundary.MatchString(text[max(at[0]-3, 0):at[0]])
	})
}

const (
	label = `(?:(?:api|private|access|secret)[ _-]?key|token|password|passwd|passphrase|secret)`
	// assigned also accepts Markdown and JSON punctuation around the operator.
	assigned  = "[\"'*`\\\\]*" + `\s*[:=：][=>]?\**\s*`
	anyValue  = `(?:"(?:\\.|[^"\\])*"|'[^']*'|\\"[^"]*"|\S+)`
	keepLabel = "${1}" + Redacted
)

// The order matters: "token: Bearer x" must lose x before it loses "Bearer".
var redactions = []struct {
	pattern     *lazyregexp.Regexp
	replacement string
}{
	{pattern(`(?s)-----BEGIN [A-Z0-9 ]*PRIVATE KEY[A-Z ]*-----.*?(?:-----END [A-Z0-9 ]*-----|$)`),
		"[REDACTED_PRIVATE_KEY]"},
	{pattern(`(?s)PuTTY-User-Key-File-\d: .*?(?:Private-MAC: \w+|$)`), "[REDACTED_PRIVATE_KEY]"},
	{pattern(`(?i)(authorization` + assigned + `["']?(?:basic|bearer|token)\s+)[^\s"']+`), keepLabel},
	// Prose has "bearer tokens", so here the value must look like one.
	{pattern(`(?i)(\bbearer\s+)(?:[\w.~+/-]*\d[\w.~+/=-]*|[\w.~+/=-]{16,})`), keepLabel},
	{pattern(`(?i)(cookie` + assigned + `)[^\r\n]+`), keepLabel},
	{pattern(`(?i)((?:` + label + `(?:s|_\w+)?|_(?:pass|pwd)|密码|口令|密钥|令牌|私钥)` + assigned +
		`|--[\w-]*` + label + `\s+)` + anyValue), keepLabel},
	{pattern(`(\s(?:-u|--user)\s+["']?[^\s:]+:)\S+`), keepLabel},
	{pattern(`(://[^\s/:@]*:)\S+@`), keepLabel + "@"},
	{pattern(`\beyJ[\w-]+\.[\w-]+\.[\w-]*`), "[REDACTED_JWT]"},
	{pattern(`\b(?:(?:sk|gh[pousr]|github_pat|glpat|xox[baprs])[-_][\w-]{12,}|` +
		`(?:nx[a-z]?_|pair_|hf_|npm_|AIza)[\w.-]{30,}|AKIA[A-Z0-9]{16}|AGE-SECRET-KEY-\w+)`), "[REDACTED_TOKEN]"},
}

// tokenTail is the rest of a token whose pattern ended before the token did.
var tokenTail = pattern(`\[REDACTED_TOKEN\][\w-]+`)

// Redact replaces whatever may be a secret: all that Find knows, and values with a label such as "password".
func Redact(text string) string {
	for _, redaction := range redactions {
		text = redaction.pattern.ReplaceAllString(text, redaction.replacement)
	}
	for _, format := range formats {
		var kept strings.Builder
		end := 0
		for _, at := range matches(format.pattern, text) {
			kept.WriteString(text[end:at[0]] + "[REDACTED_TOKEN]")
			end = at[1]
		}
		text = kept.String() + text[end:]
	}
	return tokenTail.ReplaceAllString(text, "[REDACTED_TOKEN]")
}

var keywords = []string{
	"password", "passwd", "token", "secret", "private key", "recovery code", "密码", "密钥", "恢复码", "验证码",
}

// Mentioned reports whether text has a word such as "password", which suggests that it holds a secret.
func Mentioned(text string) bool {
	text = strings.ToLower(text)
	return slices.ContainsFunc(keywords, func(word string) bool { return strings.Contains(text, word) })
}
