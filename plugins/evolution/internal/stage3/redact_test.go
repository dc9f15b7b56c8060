package stage3

import (
	"strings"
	"testing"
)

func TestSecretsAreRedactedWhereverTheCutFalls(t *testing.T) {
	for _, text := range []string{
		"API key: hunter2", `{"password": "a \" hunter2"}`, "DB_PASSWD=hunter2", "token: Bearer hunter2", "Cookie: a=b; c=hunter2",
		"Authorization: Basic hunter2", "postgres://me:hunter2@db/x", "eyJhunter2.abc.def", "sk-hunter2hunter2", "xoxb-hunter2hunter2",
		"-----BEGIN RSA PRIVATE KEY-----\nhunter2\n-----END RSA PRIVATE KEY-----", "-----BEGIN PRIVATE KEY-----\nhunter2",
	} {
		for _, before := range []int{0, maxText - 12} {
			if got := clean(strings.Repeat("x", before) + " " + text); strings.Contains(got, "hunter") || len(got) > maxText {
				t.Errorf("%q became %q", text, got[before:])
			}
		}
	}
	if plain := "Rotate the token before task-scheduler-restarts."; clean(plain) != plain {
		t.Errorf("plain text became %q", clean(plain))
	}
}
