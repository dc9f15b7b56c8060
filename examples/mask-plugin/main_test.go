package main

import (
	"encoding/json"
	"math/rand/v2"
	"os"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

const alphanumeric = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789"

// random makes credentials at run time, so that no scanner finds one in this file.
type random struct{ *rand.Rand }

func (r random) text(alphabet string, length int) string {
	text := make([]byte, length)
	for i := range text {
		text[i] = alphabet[r.IntN(len(alphabet))]
	}
	return string(text)
}

func quote(text string) string {
	quoted, _ := json.Marshal(text)
	return string(quoted)
}

func after(t *testing.T, host *sdktest.Host, tool, result string) string {
	t.Helper()
	verdict, err := host.Judge("mask", "results", sdk.Call{Tool: tool, Result: json.RawMessage(result)})
	if err != nil || verdict.Decision != sdktest.Allowed {
		t.Fatalf("got %+v, %v", verdict, err)
	}
	if verdict.Replacement == nil {
		return result
	}
	return string(verdict.Replacement)
}

func TestCredentialsAreMaskedWhereverTheyStand(t *testing.T) {
	host, r := sdktest.New(t, newPlugin()), random{rand.New(rand.NewPCG(1, 2))}
	for range 20 {
		key := "-----BEGIN PRIVATE" + " KEY-----\n" + r.text(alphanumeric, 300) + "\n-----END PRIVATE KEY-----"
		for _, c := range []struct{ rule, before, secret, after string }{
			{"github-pat", "GITHUB_TOKEN=", "ghp_" + r.text(alphanumeric, 36), "\r\nnext"},
			{"aws-access-token", "é ", "AKIA" + r.text("ABCDEFGHIJKLMNOPQRSTUVWXYZ234567", 16), ""},
			{"private-key", "", key, "\n"},
			{"url-password", "postgres://app:", r.text(alphanumeric, 6), "@db/app"},
		} {
			for _, place := range []string{
				`{"content":[{"type":"text","text":@}],"unknown":12345678901234567890}`,
				`{"content":[],"structuredContent":{"data":[1,@,@]}}`,
				`{"contents":[{"uri":"a://b","text":@}]}`,
				`{"code":-32603,"message":@}`,
				`{"structuredContent":{@:true}}`,
			} {
				got := after(t, host, "read", strings.ReplaceAll(place, "@", quote(c.before+c.secret+c.after)))
				want := strings.ReplaceAll(place, "@", quote(c.before+maskPrefix+c.rule+"]"+c.after))
				if got != want || after(t, host, "read", got) != want {
					t.Fatalf("got  %s\nwant %s", got, want)
				}
			}
		}
	}
}

func TestANameMarksItsValueAsACredential(t *testing.T) {
	secret := random{rand.New(rand.NewPCG(3, 4))}.text(alphanumeric, 32)
	got := after(t, sdktest.New(t, newPlugin()), "read", `{"api_key":"`+secret+`","id":"`+secret+`"}`)
	if want := `{"api_key":"[nexusd-masked:generic-api-key]","id":"` + secret + `"}`; got != want {
		t.Errorf("got %s", got)
	}
}

func TestOrdinaryResultsAndImagesStayAsTheyAre(t *testing.T) {
	host, r := sdktest.New(t, newPlugin()), random{rand.New(rand.NewPCG(5, 6))}
	source, err := os.ReadFile("main.go")
	if err != nil {
		t.Fatal(err)
	}
	for _, result := range []string{
		`{"content":[{"type":"text","text":` + quote(string(source)) + `}]}`,
		`{"content":[{"type":"image","data":"AA/AKIA` + r.text("ABCDEFGHIJKLMNOP", 16) + `/AA"}]}`,
		`{"structuredContent":{"artifact_id":"` + r.text("0123456789abcdef", 32) + `","url":"https://a:8443/b@c"}}`,
	} {
		if got := after(t, host, "read", result); got != result {
			t.Errorf("got %s", got)
		}
	}
}

func TestSettingsAddPatternsAndSkipRulesAndTools(t *testing.T) {
	host := sdktest.New(t, newPlugin())
	for setting, wrong := range map[string]string{"patterns": "(", "skip_rules": "no-such-rule"} {
		if _, err := host.Configure("mask", map[string]any{setting: []string{wrong}}); sdk.Code(err) != sdk.InvalidArgument {
			t.Errorf("%s: got %v", setting, err)
		}
	}
	_, err := host.Configure("mask", map[string]any{
		"patterns": []string{`PIN (\d+)`}, "skip_rules": []string{"url-password"}, "skip_tools": []string{"vault"},
	})
	const result = `{"text":"PIN 1234 at a://b:c@d"}`
	if got := after(t, host, "read", result); err != nil || got != `{"text":"PIN [nexusd-masked:custom] at a://b:c@d"}` {
		t.Errorf("got %s, %v", got, err)
	}
	if got := after(t, host, "vault", result); got != result {
		t.Errorf("got %s", got)
	}
}

func TestAMaskIsNeverWrittenBack(t *testing.T) {
	host := sdktest.New(t, newPlugin())
	for readOnly, want := range map[bool]sdktest.Decision{false: sdktest.Refused, true: sdktest.Allowed} {
		got, err := host.Judge("mask", "results", sdk.Call{
			Tool: "file", Server: "files", ReadOnly: readOnly, Arguments: json.RawMessage(`{"a":"K=[nexusd-masked:jwt]"}`),
		})
		if err != nil || got.Decision != want {
			t.Errorf("read-only %t: got %+v, %v", readOnly, got, err)
		}
	}
}

func BenchmarkMaskSourceCode(b *testing.B) {
	source, err := os.ReadFile("scanner.go")
	s, scannerErr := newScanner(nil, nil)
	if err != nil || scannerErr != nil {
		b.Fatal(err, scannerErr)
	}
	result := []byte(`{"text":` + quote(strings.Repeat(string(source), 100)) + `}`)
	b.SetBytes(int64(len(result)))
	for b.Loop() {
		if _, err := s.maskJSON(b.Context(), result); err != nil {
			b.Fatal(err)
		}
	}
}
