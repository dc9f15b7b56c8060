package stage3

import (
	"strings"
	"testing"
)

func TestSecretsAreRedactedWhereverTheCutFalls(t *testing.T) {
	for _, text := range []string{
		"API key: hunter2", `{"password": "a \" hunter2"}`, "DB_PASSWD=hunter2", "token: Bearer hunter2",
		"Cookie: a=b; c=hunter2",
		"Authorization: Basic hunter2", "postgres://me:hunter2@db/x", "eyJhunter2.abc.def", "sk-hunter2hunter2",
		"xoxb-hunter2hunter2",
		"**Password**: hunter2", "**Password:** hunter2", "`password`: hunter2", `{\"password\":\"a hunter2\"}`,
		"password => hunter2", "password := hunter2", "密码：hunter2",
		"SECRET_KEY_BASE=hunter2", "API_KEYS=hunter2", "DB_PASS=hunter2", "MYSQL_PWD=hunter2",
		"login --password hunter2", "curl -u admin:hunter2", "postgres://u:a/hunter2@h",
		"nxm_" + strings.Repeat("hunter2", 7), "nx_" + strings.Repeat("hunter2", 6),
		"AIza" + strings.Repeat("hunter2", 5), "Authorization: Bearer hunter",
		"-----BEGIN RSA PRIVATE KEY-----\nhunter2\n-----END RSA PRIVATE KEY-----",
		"-----BEGIN PRIVATE KEY-----\nhunter2",
	} {
		for _, before := range []int{0, maxText - 12} {
			got := redact(strings.Repeat("x", before) + " " + text)
			if strings.Contains(got, "hunter") || len(got) > maxText {
				t.Errorf("%q became %q", text, got[before:])
			}
		}
	}
	if plain := "Rotate the token before task-scheduler-restarts, and use bearer tokens."; redact(plain) != plain {
		t.Errorf("plain text became %q", redact(plain))
	}
}
