package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"regexp/syntax"
	"slices"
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

func TestCredentialsAreMaskedInJSONThatStandsInAText(t *testing.T) {
	host, r := sdktest.New(t, newPlugin()), random{rand.New(rand.NewPCG(7, 8))}
	const file = "id\n%s\nAPI_KEY=\"%s\"\n<db>mysql://app:%s@db</db>\nC:\\temp\\é\n"
	got := fmt.Sprintf(file, "AKIA"+r.text("ABCDEFGHIJKLMNOP", 16), r.text(alphanumeric, 32), r.text(alphanumeric, 8))
	want := fmt.Sprintf(file, maskPrefix+"aws-access-token]", maskPrefix+"generic-api-key]", maskPrefix+"url-password]")
	for depth := range 3 {
		got, want = `{"content":`+quote(got)+`}`, `{"content":`+quote(want)+`}`
		var masked, wanted struct{ Content string }
		err := errors.Join(json.Unmarshal([]byte(after(t, host, "read", got)), &masked),
			json.Unmarshal([]byte(want), &wanted))
		if err != nil || masked != wanted {
			t.Errorf("%d deep: got %q and %v, want %q", depth, masked, err, wanted)
		}
	}
}

func TestSearchingNearKeywordsFindsWhatSearchingEverywhereDoes(t *testing.T) {
	r := random{rand.New(rand.NewPCG(9, 10))}
	fast, err := newScanner(nil, nil)
	defaults, rulesErr := gitleaks()
	if err != nil || rulesErr != nil {
		t.Fatal(err, rulesErr)
	}
	pick := func(choices ...string) string { return choices[r.IntN(len(choices))] }
	total := 0
	for _, original := range append(defaults.GetOrderedRules(), urlPassword) {
		// That of Sourcegraph takes each git hash for a token, and is better for being tried only near the word.
		if original.Regex == nil || len(original.Keywords) == 0 || original.RuleID == "sourcegraph-access-token" {
			continue
		}
		var text string
		for range 6 {
			text += strings.Repeat(pick("x ", "é\n", "y"), r.IntN(150)) + pick(" ", "\n", " my_", " public_") +
				r.matchOf(t, original.Regex.String()) + pick(" ", "\n") + pick("", original.Keywords[0]+" ")
		}
		text += original.Keywords[0]
		want := fast.find(&rule{Rule: original}, text, span{0, len(text)})
		var got []span
		for near, parts := range fast.index.candidates(text) {
			for i := 0; near.RuleID == original.RuleID && i < len(parts); i++ {
				got = append(got, fast.find(near, text, parts[i])...)
			}
		}
		if total += len(want); !slices.Equal(got, want) {
			t.Errorf("%s: got %v, want %v in %q", original.RuleID, got, want, text)
		}
	}
	if total < 500 {
		t.Errorf("the texts have only %d credentials", total)
	}
}

// matchOf makes up a text that is likely to match a pattern.
func (r random) matchOf(t *testing.T, pattern string) string {
	parsed, err := syntax.Parse(pattern, syntax.Perl)
	if err != nil {
		t.Fatal(err)
	}
	var out []rune
	var write func(*syntax.Regexp)
	write = func(re *syntax.Regexp) {
		switch re.Op {
		case syntax.OpLiteral:
			out = append(out, re.Rune...)
		case syntax.OpCharClass:
			at := 2 * r.IntN(len(re.Rune)/2)
			if re.Rune[at] > '~' {
				at = 0
			}
			out = append(out, re.Rune[at]+r.Int32N(max(min(re.Rune[at+1], '~')-re.Rune[at], 0)+1))
		case syntax.OpAnyChar, syntax.OpAnyCharNotNL:
			out = append(out, '.')
		case syntax.OpAlternate:
			write(re.Sub[r.IntN(len(re.Sub))])
		case syntax.OpStar, syntax.OpPlus, syntax.OpRepeat:
			count := re.Min + 1 + r.IntN(400)
			if re.Max > 0 {
				count = re.Min + r.IntN(re.Max-re.Min+1)
			}
			for range count {
				write(re.Sub[0])
			}
		default:
			for _, sub := range re.Sub {
				write(sub)
			}
		}
	}
	write(parsed)
	return string(out)
}

func TestAURLsPasswordMayHaveABackslash(t *testing.T) {
	host := sdktest.New(t, newPlugin())
	for _, user := range []string{`CORP\tom:hidden`, `app:hid\nden`} {
		got := after(t, host, "read", `{"text":`+quote("http://"+user+"@proxy")+`}`)
		if !strings.Contains(got, ":[nexusd-masked:url-password]@proxy") {
			t.Errorf("got %s", got)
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
		_, err := host.Configure("mask", map[string]any{setting: []string{wrong}})
		if sdk.Code(err) != sdk.InvalidArgument {
			t.Errorf("%s: got %v", setting, err)
		}
	}
	_, err := host.Configure("mask", map[string]any{
		"patterns": []string{`PIN (\d+)`}, "skip_rules": []string{"url-password"}, "skip_tools": []string{"vault"},
	})
	const result = `{"text":"PIN 1234 at a://b:c@d"}`
	const want = `{"text":"PIN [nexusd-masked:custom] at a://b:c@d"}`
	if got := after(t, host, "read", result); err != nil || got != want {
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
			Tool: "file", Server: "files", ReadOnly: readOnly,
			Arguments: json.RawMessage(`{"a":"K=[nexusd-masked:jwt]"}`),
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
