package library

import (
	"regexp"
	"strings"

	"github.com/nexusd/nexusd/sdk"
)

// Each shape starts with a literal, which the matcher finds quickly. Its group is the random part.
var credentialShapes = []struct {
	what  string
	shape *regexp.Regexp
}{
	{
		"a private key",
		regexp.MustCompile(
			`-----BEGIN [A-Z0-9 ]*PRIVATE KEY(?: BLOCK)?-----(?:[\s>]|\\+[rn])*([\w+/=]{16,}|Proc-Type:|Version:|Comment:|[\w+/=]+\s+-----END)`),
	},
	{"a private key", regexp.MustCompile(`PuTTY-User-Key-File-\d: (\S+)\s+Encryption:`)},
	{"an age key", regexp.MustCompile(`AGE-SECRET-KEY-(?:PQ-)?1([A-Z0-9]{50,})`)},
	{"a GitHub token", regexp.MustCompile(`gh[pousr]_([A-Za-z0-9]{30,})`)},
	{"a GitHub token", regexp.MustCompile(`github_pat_(\w{40,})`)},
	{"a GitLab token", regexp.MustCompile(`glpat-([\w-]{20,})`)},
	{"an AWS access key", regexp.MustCompile(`A[KS]IA([A-Z0-9]{16})\b`)},
	{"a Google API key", regexp.MustCompile(`AIza([\w-]{35})`)},
	{"a Slack token", regexp.MustCompile(`xox[abeprs]-(\d[A-Za-z0-9-]{15,})`)},
	{"a Slack webhook", regexp.MustCompile(`hooks\.slack\.com/services/T\w+/B\w+/([A-Za-z0-9]{20,})`)},
	{"a Stripe key", regexp.MustCompile(`sk_live_([A-Za-z0-9]{20,})`)},
	{"a Stripe key", regexp.MustCompile(`rk_live_([A-Za-z0-9]{20,})`)},
	{"a model service's key", regexp.MustCompile(`sk-(?:proj|ant|svcacct|admin|or-v1)-([\w-]{0,100}[A-Za-z0-9]{14})`)},
	{"a model service's key", regexp.MustCompile(`sk-([A-Za-z0-9]{24,})`)},
	{"an npm token", regexp.MustCompile(`npm_([A-Za-z0-9]{36})`)},
	{"a PyPI token", regexp.MustCompile(`pypi-AgE([\w-]{50,})`)},
	{"a Hugging Face token", regexp.MustCompile(`hf_([A-Za-z0-9]{34,})`)},
	{"a Tailscale key", regexp.MustCompile(`tskey-[a-z]+-([A-Za-z0-9]{8,}-[A-Za-z0-9]{20,})`)},
	{"a signed token (JWT)", regexp.MustCompile(`eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.([\w-]{20,})`)},
	{"a Nexusd token", regexp.MustCompile(`nx[acdkmoprs]_([a-z0-9]{40,})`)},
}

// checkCredentials refuses text that holds a credential, and does not repeat it.
func checkCredentials(text string) error {
	for _, kind := range credentialShapes {
		for _, at := range kind.shape.FindAllStringSubmatchIndex(text, -1) {
			// A row of x stands in for the real thing; and "task-..." is no "sk-...".
			placeholder := strings.Trim(text[at[2]:at[3]], "xX_-") == ""
			if !placeholder && (text[at[0]] == '-' || startsWord.MatchString(text[max(at[0]-3, 0):at[0]])) {
				return sdk.Errorf("CREDENTIAL_REFUSED",
					"The document would hold what looks like %s, starting %q in its line %d, so nothing was "+
						"written: every model can read Recall. "+
						"Keep it in a private note with private_note_manage, and name that note here.", kind.what,
					text[at[0]:at[0]+3], 1+strings.Count(text[:at[0]], "\n"))
			}
		}
	}
	return nil
}

// startsWord matches what may come just before a credential: no letter or digit, but for an escape such as \n or %3D.
var startsWord = regexp.MustCompile(`(^|[^A-Za-z0-9]|\\[nrt]|%[[:xdigit:]]{2})$`)
